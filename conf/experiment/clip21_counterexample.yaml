# @package _global_
# The noisy quadratic on which Clip21-SGD stalls
defaults:
  - override /data: quadratic

rounds: 4000
evaluate_every: 10
strategy:
  batch_size: 1
  clip: 1.0
  lr: 0.001
compare:
  strategy: [clip21_sgd, clip21_sgd2m]
  clip21_sgd2m:strategy.beta: 0.01
  data.clients: [1, 16]
  metric: gradient_norm
  seed: 0
