# A small causal transformer for token ids, with a prediction for each row or for each token
_target_: fedsim.models.zoo.Transformer
width: 32  # the size of a token's embedding and of its hidden state
layers: 2  # the number of layers
heads: 4  # the number of attention heads
