# @package _global_
# DP-SGD against BISR: a head on a small frozen BERT, for the first words of some IMDB reviews
defaults:
  - override /data: text
  - override /strategy: dp_sgd
  - override /partition: iid
  - override /participation: cyclic

rounds: 220  # about 10 epochs
evaluate_every: 22
data:
  path: data/imdb.csv
  target: label
  encoder: sentence-transformers/all-MiniLM-L6-v2
  max_tokens: 64
  max_rows: 4000
  validation_fraction: 0.1
  scale: unit_rows  # unlike standard, it uses no statistics of the rows
partition:
  clients: 1
participation:
  per_round: 128
strategy:
  clip: 1
  momentum: 0.9
  weight_decay: 0.0001
  lr: 0.3
# The budget is here, or privacy=none would refuse it. `fedsim run` thus trains without privacy,
# unless it is given privacy=bisr privacy.epsilon=9.
compare:
  method: [independent, bisr, poisson, no_privacy]
  privacy.epsilon: [0.5, 1, 3, 9]
  privacy.delta: 1.0e-5
  independent:privacy: gaussian
  bisr:privacy: bisr
  poisson:privacy: gaussian
  poisson:participation: poisson
  no_privacy:privacy: none
  independent:strategy.lr: &rates [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]
  bisr:strategy.lr: *rates
  poisson:strategy.lr: *rates
  no_privacy:strategy.lr: *rates
  seed: range(3)
