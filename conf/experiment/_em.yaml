# @package _global_
# EM as in its paper: known noise and weights, and one start near the truth
defaults:
  - override /data: mixture

rounds: 30
evaluate_every: 0
data:
  dimensions: 10
strategy:
  learn_weights: false
  sigma: 1.0
  start_radius: 0.2
  tolerance: 1.0e-6
compare:
  strategy: fedem
  metric: error
  seed: range(5)
