# Fine-tunes all of data.encoder, under a linear head; needs data=text data.form=tokens
_target_: fedsim.models.text.Bert

_about_:
  from_data: [encoder]  # the token ids mean nothing to any other encoder
