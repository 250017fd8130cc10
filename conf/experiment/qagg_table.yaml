# @package _global_
# Q-aggregation and its baselines for linear regression, on the data that the command names
compare:
  method: [local, pooled, blend, qagg_unblended, qagg]
  pooled:strategy.ridge: auto
  qagg_unblended:strategy: qagg
  qagg_unblended:strategy.blend: false
  seed: 0
