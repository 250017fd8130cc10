format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/clip21_sgd
init: null
device: auto
tensorboard: false
strategy:
  name: clip21_sgd
  _target_: fedsim.strategies.clip21.Clip21
  client:
    _target_: fedsim.clients.clip21.Clip21Client
  lr: 0.1
  clip: 0.1
  batch_size: null
  diagnostics: true
  beta: 1.0
  beta_hat: 1.0
partition:
  _target_: fedsim.data.partition.Iid
  clients: 4
  shuffle: true
  seed: null
model:
  _target_: fedsim.models.zoo.NonconvexLogistic
  strength: 0.001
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
  _target_: fedsim.data.readers.libsvm.Libsvm
  path: HERE/tables/table.libsvm
  test_path: null
  task: auto
privacy:
  _target_: fedsim.privacy.settings.no_privacy
