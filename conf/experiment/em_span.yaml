# @package _global_
# EM's error by round, over the largest gap between groups
defaults: [_em, _self_]

compare:
  data.span: [1, 10, 100]
