# Baseline: one model on all the rows brought together
defaults: [_local_sgd, _self_]
name: pooled
_target_: fedsim.strategies.personal.baselines.Pooled
client:
  _target_: fedsim.clients.personal.baselines.PooledClient
batch_size: 32
ridge: 0.0  # the penalty of a linear regression; auto picks it by leave-one-out error

_about_:
  rank: 20
  suits:
    least_squares: {ridge: auto}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
  note: pooled needs all rows in one place, which isn't counted as sent.
