# @package _global_
# Clipping under local DP: an MLP on MNIST, with both the learning rate and the clip norm tuned
defaults:
  - override /data: mnist
  - override /privacy: gaussian
  - override /strategy: clip21_sgd2m
  - override /model: mlp
  - override /participation: all

rounds: 50
evaluate_every: 0
data:
  validation_fraction: 0.1
partition:
  clients: 25
  seed: ${seed}  # other clients for each seed; the test rows are MNIST's own
model:
  hidden: [32]
privacy:
  trust: local
  epsilon: 27
  delta: 0.001
strategy:
  diagnostics: false
  batch_size: 256
compare:
  strategy: [clip_sgd, clip21_sgd2m]
  clip21_sgd2m:strategy.beta: 0.1
  clip_sgd:strategy.lr: &rates [0.1, 1, 10]
  clip21_sgd:strategy.lr: *rates
  clip21_sgd2m:strategy.lr: *rates
  clip_sgd:strategy.clip: &clips [0.0001, 0.001, 0.01, 0.1]
  clip21_sgd:strategy.clip: *clips
  clip21_sgd2m:strategy.clip: *clips
  seed: 0
