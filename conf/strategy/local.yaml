# Baseline: each client trains alone
defaults: [_local_sgd, _self_]
name: local
_target_: fedsim.strategies.personal.baselines.Local
client:
  _target_: fedsim.clients.personal.baselines.LocalClient
ridge: auto  # the penalty of a linear regression; auto picks it by leave-one-out error

_about_:
  rank: 10
  suits:
    least_squares: {}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
  note: local trains each client alone, and sends the models only to be stored.
