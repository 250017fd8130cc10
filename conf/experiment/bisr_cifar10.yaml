# @package _global_
# DP-SGD against BISR: the ConvNet on CIFAR-10, for a tenth of an epoch
defaults:
  - override /data: cifar10
  - override /privacy: bisr
  - override /strategy: dp_sgd
  - override /model: convnet
  - override /partition: iid
  - override /participation: cyclic

rounds: 40
evaluate_every: 0
partition:
  clients: 1
participation:
  per_round: 128
privacy:
  epsilon: 9
  bands: 4
strategy:
  clip: 10
  momentum: 0.9
  weight_decay: 0.0001
  lr: 0.01
compare:
  method: [independent, bisr]
  independent:privacy: gaussian
  independent:privacy.bands: 1
  seed: 0
