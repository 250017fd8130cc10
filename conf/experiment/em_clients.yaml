# @package _global_
# EM's error by round, over the number of clients
defaults: [_em, _self_]

compare:
  data.clients: [100, 1000, 10000]
