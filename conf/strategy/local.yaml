# Baseline: each client trains alone
defaults: [_local_sgd, _self_]
name: local
_target_: fedsim.strategies.baselines.Local
client:
  _target_: fedsim.clients.baselines.LocalClient
ridge: auto  # linear regression's penalty; auto picks it by leave-one-out error
