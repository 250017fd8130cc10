# @package _global_
# The same with more shifts and 5 seeds
defaults: [qagg_concept, _self_]

compare:
  data.s: [0, 0.2, 0.4, 0.6, 0.8, 1]
  seed: range(5)
