# @package _global_
# The same over clip norms, with more rounds and 3 seeds
defaults: [clip21_genes, _self_]

rounds: 1000
compare:
  strategy.clip: [0.0001, 0.001, 0.01, 0.1]
  seed: range(3)
