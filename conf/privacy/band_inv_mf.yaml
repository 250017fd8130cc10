# @package _global_
# Correlated noise: a banded inverse, optimised for the run
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg
  - override /participation: cyclic

privacy:
  mechanism: band_inv_mf
