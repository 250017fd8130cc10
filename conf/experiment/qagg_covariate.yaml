# @package _global_
# Q-aggregation under covariate shift, over the sizes of an MLP
defaults:
  - override /data: covariate_shift
  - override /model: mlp
  - override /strategy: qagg

rounds: 300
evaluate_every: 0
data:
  spread: 2.0  # at the default, no method learns much in so few rounds
strategy:
  lr: 0.1
  epochs: 2
compare:
  strategy: [local, fedavg, qagg]
  qagg:strategy.embed: x
  model.hidden: ["[4]", "[32]"]
  local:strategy.lr: &rates [0.03, 0.1, 0.3]
  fedavg:strategy.lr: *rates
  qagg:strategy.lr: *rates
  seed: 0
