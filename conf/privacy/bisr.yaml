# @package _global_
# Correlated noise: the banded inverse square root
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg
  - override /participation: cyclic

privacy:
  mechanism: bisr
