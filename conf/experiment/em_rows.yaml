# @package _global_
# EM's error by round, over a client's rows
defaults: [_em, _self_]

compare:
  data.rows: [2, 10, 100]
