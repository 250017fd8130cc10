# @package _global_
# The same with more values and 50 seeds
defaults: [em_span, _self_]

compare:
  seed: range(50)
  data.span: [1, 2, 5, 10, 20, 50, 100, 1000]
