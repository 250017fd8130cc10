# @package _global_
# Waiting for all clients, a deadline, and FedBuff, each for about the same simulated time
defaults:
  - _mnist_mlp
  - override /clock: simulated

compare:
  method: [waiting, deadline, fedbuff]
  waiting:rounds: 6
  waiting:evaluate_every: 1
  deadline:clock.deadline: 4
  deadline:rounds: 30
  fedbuff:strategy.buffer: 5
  fedbuff:rounds: 100
  waiting:strategy.lr: &rates [0.03, 0.1, 0.3, 1]
  deadline:strategy.lr: *rates
  fedbuff:strategy.lr: *rates
