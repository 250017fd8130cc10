# @package _global_
# Tuned, over clip norms
rounds: 20000
evaluate_every: 1000
strategy:
  batch_size: 32
compare:
  strategy: [clip_sgd, clip21_sgd, clip21_sgd2m]
  strategy.clip: [0.0001, 0.001, 0.01, 0.1]
  clip_sgd:strategy.lr: &rates [0.001, 0.01, 0.1, 1, 10]
  clip21_sgd:strategy.lr: *rates
  clip21_sgd2m:strategy.lr: *rates
  seed: range(3)
