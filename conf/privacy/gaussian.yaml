# @package _global_
# Independent Gaussian noise
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg

privacy:
  mechanism: gaussian
