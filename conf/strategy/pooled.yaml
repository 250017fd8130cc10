# Baseline: one model on all the rows brought together
defaults: [_local_sgd, _self_]
name: pooled
_target_: fedsim.strategies.baselines.Pooled
client:
  _target_: fedsim.clients.baselines.PooledClient
batch_size: 32
ridge: 0.0  # linear regression's penalty; auto picks it by leave-one-out error
