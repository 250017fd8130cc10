# @package _global_
# Q-aggregation and its baselines for classes, tuned on rows that stay out of training
rounds: 40
evaluate_every: 0
data:
  validation_fraction: 0.1
compare:
  strategy: [local, fedavg, finetune, qagg]
  local:strategy.lr: &rates [0.01, 0.03, 0.1]
  fedavg:strategy.lr: *rates
  finetune:strategy.lr: *rates
  qagg:strategy.lr: *rates
