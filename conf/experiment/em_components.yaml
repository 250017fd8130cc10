# @package _global_
# EM's error by round, over the number of groups
defaults: [_em, _self_]

compare:
  data.components: [2, 4, 8]
