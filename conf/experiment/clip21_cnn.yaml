# @package _global_
# Clip21-SGD2M at its defaults and with a leak, against a tuned Clip-SGD: a CNN on CIFAR-10
defaults:
  - override /data: cifar10
  - override /model: cnn
  - override /partition: iid
  - override /participation: all

rounds: 300
evaluate_every: 0
data:
  validation_fraction: 0.1
partition:
  clients: 4
compare:
  method: [clip_sgd, defaults, small_clip, leak]
  strategy.batch_size: 16
  strategy.diagnostics: false
  clip_sgd:strategy.clip: 0.01
  clip_sgd:strategy.lr: [3, 10, 20, 30, 50, 100]
  defaults:strategy: clip21_sgd2m
  small_clip:strategy: clip21_sgd2m
  small_clip:strategy.clip: 0.01
  small_clip:strategy.beta: [0.1, 0.5]
  small_clip:strategy.lr: [0.01, 0.03, 0.1]
  leak:strategy: clip21_sgd2m
  leak:strategy.clip: 0.01
  leak:strategy.leak: 0.3
  leak:strategy.beta: [0.1, 0.5]
  leak:strategy.lr: [2, 5, 10]
  seed: range(3)
