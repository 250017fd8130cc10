# @package _global_
# The same with more values and 50 seeds
defaults: [em_snr, _self_]

compare:
  seed: range(50)
  data.snr: [0.25, 0.5, 1, 1.5, 2, 3, 5, 10]
