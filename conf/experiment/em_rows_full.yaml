# @package _global_
# The same with more values and 50 seeds
defaults: [em_rows, _self_]

compare:
  seed: range(50)
  data.rows: [1, 2, 3, 5, 10, 30, 100, 300]
