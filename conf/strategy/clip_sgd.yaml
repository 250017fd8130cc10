# Baseline: gradient descent on the mean of the clients' clipped gradients
name: clip_sgd
_target_: fedsim.strategies.sgd.clip21.ClipSgd
client:
  _target_: fedsim.clients.sgd.clip21.ClipSgdClient
lr: 0.1  # the server's step size, which is the paper's gamma
clip: 0.1  # the bound on the norm of a client's update, which is the paper's tau; with privacy.unit=example, strategy.row_clip bounds each row's gradient
batch_size: null  # the rows in a batch; null takes all of a client's rows
diagnostics: true  # true logs the share of updates clipped, and the norm of the full gradient
