# @package _global_
# Correlated noise: a band optimised for the run, amplified by cyclic Poisson sampling
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg
  - override /participation: cyclic_poisson

privacy:
  mechanism: band_mf
