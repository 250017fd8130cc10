# @package _global_
# Clip21-SGD2M over clip norms, with and without a leak: ResNet-20 on CIFAR-10
defaults:
  - override /data: cifar10
  - override /model: resnet20
  - override /partition: iid
  - override /participation: all

rounds: 300
evaluate_every: 0
data:
  validation_fraction: 0.1
partition:
  clients: 4
compare:
  method: [clip_sgd, small, small_leak, medium, medium_leak, large, large_leak]
  strategy.batch_size: 16
  strategy.diagnostics: false
  clip_sgd:strategy.clip: 0.01
  clip_sgd:strategy.lr: [10, 30, 100]
  small:strategy: clip21_sgd2m
  small:strategy.clip: 0.01
  small:strategy.beta: 0.1
  small:strategy.lr: [0.003, 0.01, 0.03]
  small_leak:strategy: clip21_sgd2m
  small_leak:strategy.clip: 0.01
  small_leak:strategy.beta: 0.5
  small_leak:strategy.leak: 0.3
  small_leak:strategy.lr: [3, 10, 30]
  medium:strategy: clip21_sgd2m
  medium:strategy.clip: 0.1
  medium:strategy.beta: 0.1
  medium:strategy.lr: [0.01, 0.03, 0.1]
  medium_leak:strategy: clip21_sgd2m
  medium_leak:strategy.clip: 0.1
  medium_leak:strategy.beta: 0.5
  medium_leak:strategy.leak: 0.3
  medium_leak:strategy.lr: [0.3, 1, 3]
  large:strategy: clip21_sgd2m
  large:strategy.clip: 1
  large:strategy.beta: 0.1
  large:strategy.lr: [0.03, 0.1, 0.3]
  large_leak:strategy: clip21_sgd2m
  large_leak:strategy.clip: 1
  large_leak:strategy.beta: 0.5
  large_leak:strategy.leak: 0.3
  large_leak:strategy.lr: [0.03, 0.1, 0.3]
  seed: 0
