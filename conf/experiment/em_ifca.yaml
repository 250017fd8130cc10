# @package _global_
# EM against IFCA on the mixture. Both know the number of groups, and have 8 starts
defaults:
  - override /data: mixture

evaluate_every: 0
data:
  rows: 10
  test_fraction: 0.5
compare:
  strategy: [ifca, fedem]
  strategy.components: 3
  fedem:strategy.starts: 8
  ifca:rounds: 40
  ifca:strategy.restarts: 8
  ifca:strategy.lr: [0.03, 0.1, 0.3, 1]
  data.snr: [1, 2, 5]
  seed: range(3)
