# @package _global_
# EM's rounds, over the number of groups and the signal-to-noise ratio
defaults: [_em, _self_]

data:
  dimensions: 16
compare:
  data.components: [2, 4, 16]
  data.snr: [0.7, 1.4, 2, 4, 8]
  metric: rounds
