format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/fedadam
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
  name: fedadam
  _target_: fedsim.strategies.fedavg.FedAdam
  client:
    _target_: fedsim.clients.sgd.FedAvgClient
  clip: auto
  server_lr: 0.01
  weight_decay: 0.0
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
partition:
  _target_: fedsim.data.partition.Natural
model:
  _target_: fedsim.models.zoo.Linear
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
  scale: standard
  public: {}
  transform: null
  _target_: fedsim.data.readers.leaf.Leaf
  path: HERE/tables/leaf.json
  test_path: null
  shape: null
  task: auto
privacy:
  _target_: fedsim.privacy.settings.no_privacy
