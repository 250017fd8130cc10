# @package _global_
# Q-aggregation on FEMNIST's writers, from LEAF's files
defaults:
  - override /data: leaf
  - override /model: mlp
  - override /strategy: qagg

rounds: 8
evaluate_every: 0
data:
  path: data/femnist
model:
  hidden: [32]
strategy:
  lr: 0.1
compare:
  strategy: [local, fedavg, finetune, qagg]
  seed: 0
