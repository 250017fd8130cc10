# @package _global_
# The same with all of BERT-base trained, as in the paper; far too slow for a CPU
defaults:
  - bisr_imdb_full
  - _self_
  - override /model: bert

data:
  form: tokens
  scale: none
strategy:
  lr: 0.003
compare:
  bisr:privacy.bands: 4
  privacy.memory_mb: 4096  # three vectors of 109 million 8-byte numbers
  independent:strategy.lr: &rates [0.0003, 0.001, 0.003, 0.01, 0.03]
  bisr:strategy.lr: *rates
  poisson:strategy.lr: *rates
  no_privacy:strategy.lr: *rates
