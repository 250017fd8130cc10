# A small causal transformer for token ids, with a prediction for each row or for each token
_target_: fedsim.models.sequence.Transformer
width: 32
layers: 2
heads: 4
