format: 1
workdir: HERE
seed: 0
rounds: 1
evaluate_every: 1
out: slim
init: null
device: auto
tensorboard: false
strategy:
  lr: 0.05
  epochs: 1
  batch_size: 10
  shuffle: true
  local:
    optimizer: sgd
    momentum: null
    weight_decay: 0.0
    steps: null
    schedule: constant
    decay: null
    clip: null
  name: fedavg
  _target_: fedsim.strategies.sgd.fedavg.FedAvg
  client:
    _target_: __main__.OwnBias
  clip: auto
  server_lr: 1.0
  weight_decay: 0.0
partition:
  _target_: fedsim.data.partition.Auto
  clients: null
  seed: null
model:
  _target_: fedsim.base.given.module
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
  test_fraction: 0.2
  validation_fraction: 0.0
  scale: none
  public: {}
  transform: null
  _target_: fedsim.data.arrays.factory.TorchData
  factory: fedsim.base.given.data
  task: auto
  lazy: auto
  workers: 0
privacy:
  _target_: fedsim.privacy.settings.no_privacy
edition: 2
