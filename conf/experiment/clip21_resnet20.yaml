# @package _global_
# Clipping without noise: ResNet-20 on CIFAR-10, for a few untuned steps
defaults:
  - _deep
  - _self_
  - override /model: resnet20

rounds: 60
strategy:
  batch_size: 16
