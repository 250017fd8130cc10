# @package _global_
# The same with more values and 50 seeds
defaults: [em_components, _self_]

compare:
  seed: range(50)
  data.components: [2, 3, 4, 6, 8, 12, 16]
