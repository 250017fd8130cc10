# @package _global_
# The same over 1,024 rounds, from 4 participations to 256
defaults: [bisr_rmse, _self_]

rounds: 1024
data:
  clients: 256
compare:
  privacy.bands: [2, 4, 8, 16, 32, 64, 128, 256]
  participation.per_round: [1, 4, 16, 64]
