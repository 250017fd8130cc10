# SGD on clipped gradients of single rows; participation picks the rows of each batch
name: dp_sgd
_target_: fedsim.strategies.sgd.dp_sgd.DpSgd
client:
  _target_: fedsim.clients.sgd.dp_sgd.DpSgdClient
lr: 0.1  # the server's step size
clip: 1.0  # the bound on the norm of a row's gradient, or adaptive, which begins at strategy.clip_start
momentum: 0.0  # the server's momentum
weight_decay: 0.0  # the share of each parameter that the server takes off in a round

_about_:
  rank: 90
  suits:
    private: {lr: [0.03, 0.1, 0.3], clip: [0.03, 0.3, 3]}
