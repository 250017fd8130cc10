# @package _global_
# Q-aggregation against Ditto under concept shift, each tuned on validation rows
defaults: [qagg_concept, _self_]

evaluate_every: 0
compare:
  strategy: [ditto, qagg]
  ditto:rounds: 200
  ditto:strategy.lr: [0.01, 0.03, 0.1, 0.2]
  ditto:strategy.mu: [0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5]
  seed: range(3)
