# @package _global_
# The same for 100 rounds, tuned, with 3 seeds
defaults: [clip21_mnist_rows, _self_]

rounds: 100
participation:
  per_round: 2700
compare:
  dp_sgd:strategy.lr: &rates [1, 3, 10]
  clip_sgd:strategy.lr: *rates
  clip21_sgd2m:strategy.lr: *rates
  dp_sgd:strategy.clip: [0.5, 1]  # of a row's gradient, where the others have row_clip=1
  clip_sgd:strategy.clip: &clips [0.1, 1]
  clip21_sgd2m:strategy.clip: *clips
  seed: range(3)
