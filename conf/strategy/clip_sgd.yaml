# Baseline: gradient descent on the mean of the clients' clipped gradients
name: clip_sgd
_target_: fedsim.strategies.clip21.ClipSgd
client:
  _target_: fedsim.clients.clip21.ClipSgdClient
lr: 0.1  # the paper's gamma
clip: 0.1  # the paper's tau
batch_size: null  # null takes all of a client's rows
diagnostics: true  # log the share of updates clipped, and with the scores the full gradient's norm
