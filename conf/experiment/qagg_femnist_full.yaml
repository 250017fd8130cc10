# @package _global_
# The same with more rounds, tuned
defaults: [qagg_femnist, _self_]

rounds: 40
compare:
  local:strategy.lr: &rates [0.003, 0.01, 0.03, 0.1, 0.3]
  fedavg:strategy.lr: *rates
  finetune:strategy.lr: *rates
  qagg:strategy.lr: *rates
  seed: range(3)
