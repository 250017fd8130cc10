# @package _global_
# A small MLP on MNIST, with 20 clients
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /partition: iid
  - override /participation: all

rounds: 40
evaluate_every: 4
partition:
  clients: 20
model:
  hidden: [32]
strategy:
  batch_size: 32
  local:
    steps: 10
