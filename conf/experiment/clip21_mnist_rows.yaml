# @package _global_
# Clipping with rows protected at each client: softmax regression on MNIST
defaults:
  - _self_
  - override /data: mnist
  - override /privacy: gaussian
  - override /strategy: clip21_sgd2m
  - override /model: linear
  - override /partition: shards
  - override /participation: poisson

rounds: 20
evaluate_every: 0
data:
  validation_fraction: 0.1
partition:
  clients: 25
  seed: ${seed}  # other clients for each seed; the test rows are MNIST's own
privacy:
  unit: example
  trust: local
  epsilon: 1
compare:
  strategy: [dp_sgd, clip_sgd, clip21_sgd2m]
  strategy.diagnostics: false
  clip21_sgd2m:strategy.beta: 0.1
  dp_sgd:strategy.lr: 3
  clip_sgd:strategy.lr: 3
  clip21_sgd2m:strategy.lr: 3
  dp_sgd:strategy.clip: 1
  clip_sgd:strategy.clip: 1
  clip21_sgd2m:strategy.clip: 1
  seed: 0
