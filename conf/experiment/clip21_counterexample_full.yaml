# @package _global_
# The same with more rounds and 3 seeds
defaults: [clip21_counterexample, _self_]

rounds: 10000
compare:
  seed: range(3)
