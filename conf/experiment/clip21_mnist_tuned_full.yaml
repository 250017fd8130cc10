# @package _global_
# The same at the paper's five budgets, with 3 seeds
defaults: [clip21_mnist_tuned, _self_]

compare:
  strategy: [clip_sgd, clip21_sgd, clip21_sgd2m]
  privacy.epsilon: [3, 5.2, 9, 15.6, 27]
  seed: range(3)
