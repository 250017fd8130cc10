# @package _global_
# The same with more values and 50 seeds
defaults: [em_clients, _self_]

compare:
  seed: range(50)
  data.clients: [30, 100, 300, 1000, 3000, 10000, 30000]
