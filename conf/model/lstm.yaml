# A small LSTM for token ids, with a prediction for each row or for each token
_target_: fedsim.models.sequence.Lstm
width: 64  # of the embedding and of the state
layers: 1
