# @package _global_
# Clipping under local DP: an MLP on MNIST, with 5 of 25 clients a round
defaults:
  - _local_dp
  - _self_
  - override /model: mlp
  - override /participation: cyclic

model:
  hidden: [32]
participation:
  per_round: 5
