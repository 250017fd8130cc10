# @package _global_
# Waiting for all clients, a deadline, and FedBuff, each with about 400 updates from clients
defaults:
  - _mnist_mlp
  - _self_
  - override /clock: simulated

compare:
  method: [waiting, deadline, fedbuff]
  waiting:rounds: 20
  waiting:evaluate_every: 1
  deadline:clock.deadline: 4
  deadline:rounds: 34
  deadline:evaluate_every: 1
  fedbuff:strategy.buffer: 5
  fedbuff:rounds: 80
  fedbuff:evaluate_every: 2
  waiting:strategy.lr: &rates [0.03, 0.1, 0.3, 1]
  deadline:strategy.lr: *rates
  fedbuff:strategy.lr: *rates
