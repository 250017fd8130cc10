# @package _global_
# The mechanism, bands and sampling with the least noise, chosen from public inputs
defaults:
  - _common@privacy
  - _self_
  - override /strategy: fedavg
  - override /participation: auto

privacy:
  mechanism: auto
