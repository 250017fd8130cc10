# @package _global_
# The paper's budgets, with wider grids
rounds: 150
strategy:
  batch_size: 256
compare:
  strategy: [clip_sgd, clip21_sgd, clip21_sgd2m]
  privacy.epsilon: [3, 5.2, 9, 15.6, 27]
  clip_sgd:strategy.clip: &clips [0.0001, 0.001, 0.01, 0.1, 1]
  clip21_sgd:strategy.clip: *clips
  clip21_sgd2m:strategy.clip: *clips
  clip_sgd:strategy.lr: &rates [0.01, 0.1, 1]
  clip21_sgd:strategy.lr: *rates
  clip21_sgd2m:strategy.lr: *rates
  seed: range(3)
