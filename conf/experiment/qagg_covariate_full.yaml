# @package _global_
# The same with more sizes, rounds, baselines and seeds
defaults: [qagg_covariate, _self_]

rounds: 2000
compare:
  strategy: [local, fedavg, finetune, qagg, oracle]
  model.hidden: ["[2]", "[4]", "[16]", "[64]", "[64,64]"]
  finetune:strategy.lr: &rates [0.03, 0.1, 0.3]
  oracle:strategy.lr: *rates
  seed: range(5)
