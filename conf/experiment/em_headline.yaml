# @package _global_
# EM's rounds on 6,000 rows; repeat it with other data.rows and data.clients of that product
defaults: [_em, _self_]

data:
  snr: 2
  rows: 5
  clients: 1200
compare:
  metric: rounds
