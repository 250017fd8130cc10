# Low-rank adapters in data.encoder, under a linear head; needs data=text
_target_: fedsim.models.text.Lora
rank: 4  # the rank of each adapter
layers: 2  # how many of the encoder's last layers get adapters

_about_:
  from_data: [encoder]
