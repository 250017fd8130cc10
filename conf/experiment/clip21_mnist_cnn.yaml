# @package _global_
# Clipping under local DP: a CNN on MNIST
defaults:
  - _local_dp
  - _self_
  - override /participation: all

strategy:
  batch_size: 16
