format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/clip21_sgd2m
init: null
device: auto
tensorboard: false
strategy:
  name: clip21_sgd2m
  _target_: fedsim.strategies.clip21.Clip21
  client:
    _target_: fedsim.clients.clip21.Clip21Client
  lr: 0.1
  clip: 0.1
  batch_size: 1
  diagnostics: true
  beta: 0.5
  beta_hat: 1.0
partition:
  _target_: fedsim.data.partition.Natural
model:
  _target_: fedsim.models.zoo.Quadratic
participation:
  _target_: fedsim.participation.All
  dropout: 0.0
runtime:
  _target_: fedsim.runtimes.local.LocalRuntime
  nodes: 1
  state_mb: 256
data:
  split: rows
  split_seed: 0
  test_fraction: 0.0
  validation_fraction: 0.0
  scale: none
  public: {}
  transform: null
  _target_: fedsim.data.synthetic.Quadratic
  clients: 4
privacy:
  _target_: fedsim.privacy.settings.no_privacy
