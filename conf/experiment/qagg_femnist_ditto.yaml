# @package _global_
# Q-aggregation in both forms against Ditto on FEMNIST's writers, with 3 seeds
defaults: [qagg_femnist_tuned, _self_]

compare:
  method: [ditto, ditto_two_rates, qagg, mix_models]
  strategy: null
  ditto:strategy.lr: [0.01, 0.03, 0.1]
  ditto:strategy.mu: [0.1, 0.3, 1, 3]
  ditto_two_rates:strategy: ditto
  ditto_two_rates:strategy.lr: 0.1  # FedAvg's best on the validation rows
  ditto_two_rates:strategy.personal_lr: [0.003, 0.01]
  ditto_two_rates:strategy.mu: [1, 3, 10]
  mix_models:strategy: qagg
  mix_models:strategy.mix: models
  mix_models:strategy.lr: [0.01, 0.03, 0.1]
  seed: range(3)
