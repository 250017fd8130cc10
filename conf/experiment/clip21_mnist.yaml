# @package _global_
# Clipping under local DP: an MLP on MNIST
defaults:
  - _local_dp
  - _self_
  - override /model: mlp
  - override /participation: all

model:
  hidden: [32]
compare:
  privacy.epsilon: [9, 27]
