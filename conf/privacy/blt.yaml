# @package _global_
# Correlated noise from at most four buffers, optimised for the run
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg
  - override /participation: cyclic

privacy:
  mechanism: blt
