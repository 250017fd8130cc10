# @package _global_
# The mechanism, bands and sampling with the least noise, chosen from public inputs
defaults:
  - _common@privacy
  - _self_
  - override /participation: auto

privacy:
  mechanism: auto
