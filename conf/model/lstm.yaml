# A small LSTM for token ids, with a prediction for each row or for each token
_target_: fedsim.models.zoo.Lstm
width: 64  # the size of a token's embedding and of its hidden state
layers: 1  # the number of layers
