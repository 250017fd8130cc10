# @package _global_
# Clipping on MNIST, where each of 25 clients adds its own noise
defaults:
  - override /data: mnist
  - override /privacy: gaussian
  - override /strategy: clip21_sgd2m

rounds: 30
evaluate_every: 0
partition:
  clients: 25
privacy:
  trust: local
  epsilon: 27
  delta: 0.001
strategy:
  batch_size: 64
  diagnostics: false
compare:
  strategy: [clip_sgd, clip21_sgd2m]
  clip21_sgd2m:strategy.beta: 0.1
  clip_sgd:strategy.clip: &clips [0.01, 0.1, 1]
  clip21_sgd2m:strategy.clip: *clips
  seed: 0
