# @package _global_
# EM's error by round, over the signal-to-noise ratio
defaults: [_em, _self_]

compare:
  data.snr: [0.5, 1, 2, 5]
