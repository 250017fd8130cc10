# @package _global_
# Clipping on LIBSVM's Duke and Leukemia, with a non-convex loss
defaults:
  - override /data: libsvm
  - override /model: nonconvex_logistic
  - override /strategy: clip21_sgd2m

rounds: 500
data:
  path: data/libsvm/duke.bz2
  scale: unit_rows
  test_fraction: 0.0
partition:
  clients: 4
  shuffle: false
strategy:
  batch_size: 3
  clip: 0.001
compare:
  data.path: [data/libsvm/duke.bz2, data/libsvm/leu.bz2]
  strategy: [clip_sgd, clip21_sgd, clip21_sgd2m]
  clip21_sgd2m:strategy.beta: 0.1
  clip_sgd:strategy.lr: &rates [0.5, 4, 32]
  clip21_sgd:strategy.lr: *rates
  clip21_sgd2m:strategy.lr: *rates
  metric: gradient_norm
  seed: 0
