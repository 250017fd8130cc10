# @package _global_
# The same tuned, at two budgets, and also with Clip21 and with amplification
defaults: [bisr_mnist, _self_]

compare:
  method: [independent, independent_clip21, bisr, bisr_clip21, poisson, bins, bins_clip21, auto,
           independent_momentum, bisr_momentum, poisson_momentum]
  independent_clip21:privacy: gaussian
  independent_clip21:strategy: clip21_sgd
  bisr_clip21:privacy.bands: 32
  bisr_clip21:strategy: clip21_sgd
  poisson:privacy: gaussian
  poisson:participation: poisson
  bins:participation: balls_in_bins
  bins_clip21:participation: balls_in_bins
  bins_clip21:strategy: clip21_sgd
  auto:privacy: auto
  auto:participation: auto
  independent:strategy.lr: &rates [0.03, 0.1, 0.3]
  independent:strategy.clip: &clips [0.03, 0.1, 0.3, 1, 3]
  independent_clip21:strategy.lr: *rates
  independent_clip21:strategy.clip: *clips
  bisr:strategy.lr: *rates
  bisr:strategy.clip: *clips
  bisr_clip21:strategy.lr: *rates
  bisr_clip21:strategy.clip: *clips
  poisson:strategy.lr: *rates
  poisson:strategy.clip: *clips
  bins:strategy.lr: *rates
  bins:strategy.clip: *clips
  bins_clip21:strategy.lr: *rates
  bins_clip21:strategy.clip: *clips
  auto:strategy.lr: *rates
  auto:strategy.clip: *clips
  independent_momentum:strategy: fedavgm
  independent_momentum:privacy: gaussian
  independent_momentum:strategy.lr: 1
  independent_momentum:strategy.batch_size: "null"
  independent_momentum:strategy.clip: &few [0.3, 1, 3]
  independent_momentum:strategy.server_lr: &small [0.001, 0.003, 0.01, 0.03]
  bisr_momentum:strategy: fedavgm
  bisr_momentum:privacy.bands: 32
  bisr_momentum:strategy.lr: 1
  bisr_momentum:strategy.batch_size: "null"
  bisr_momentum:strategy.clip: *few
  bisr_momentum:strategy.server_lr: *small
  poisson_momentum:strategy: fedavgm
  poisson_momentum:privacy: gaussian
  poisson_momentum:participation: poisson
  poisson_momentum:strategy.lr: 1
  poisson_momentum:strategy.batch_size: "null"
  poisson_momentum:strategy.clip: *few
  poisson_momentum:strategy.server_lr: *small
  privacy.epsilon: [4, 1]
  seed: range(3)
