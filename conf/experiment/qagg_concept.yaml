# @package _global_
# Q-aggregation under concept shift
defaults:
  - override /data: concept_shift
  - override /strategy: qagg

compare:
  strategy: [local, pooled, blend, qagg, oracle]
  pooled:strategy.ridge: auto
  data.s: [0, 0.4, 1]
  seed: 0
