# @package _global_
# The same for 10 epochs, with the batch and the learning rates of the paper's notebook
defaults: [bisr_cifar10, _self_]

rounds: 980
evaluate_every: 98
participation:
  per_round: 512
strategy:
  lr: 0.07  # the notebook's 0.7, as it scales gradients by 1 − momentum
compare:
  independent:strategy.lr: 0.01
