# @package _global_
# Independent noise against BISR, for whole clients: softmax regression on MNIST
defaults:
  - override /data: mnist
  - override /privacy: bisr
  - override /strategy: clip_sgd
  - override /model: linear
  - override /partition: shards
  - override /participation: cyclic

rounds: 400
evaluate_every: 0
data:
  validation_fraction: 0.1
partition:
  clients: 1000
  seed: ${seed}  # other clients for each seed; the test rows are MNIST's own
participation:
  per_round: 50
compare:
  method: [independent, bisr]
  independent:privacy: gaussian
  bisr:privacy.bands: 32
  privacy.epsilon: 1
  seed: 0
