# @package _global_
# Clipping without noise: VGG-16 on CIFAR-10, for a few untuned steps
defaults:
  - _deep
  - _self_
  - override /model: vgg16

rounds: 10
strategy:
  batch_size: 8
