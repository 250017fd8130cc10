# @package _global_
# The mean against robust rules, when a fifth of the clients attack
defaults: [_mnist_mlp, _self_]

compare:
  method: [mean, median, trimmed_mean, krum]
  attack: [none, sign_flip]
  attack.scale: 10
  median:aggregate: median
  trimmed_mean:aggregate: trimmed_mean
  krum:aggregate: krum
  mean:strategy.lr: &rates [0.03, 0.1, 0.3, 1]
  median:strategy.lr: *rates
  trimmed_mean:strategy.lr: *rates
  krum:strategy.lr: *rates
