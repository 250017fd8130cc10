# @package _global_
# Clipping without noise, at a small clip norm, on CIFAR-10
defaults:
  - override /data: cifar10
  - override /strategy: clip21_sgd2m
  - override /partition: iid
  - override /participation: all

evaluate_every: 0
partition:
  clients: 4
strategy:
  clip: 0.01
  diagnostics: false
compare:
  strategy: [clip_sgd, clip21_sgd2m]
  clip21_sgd2m:strategy.beta: 0.1
  seed: 0
