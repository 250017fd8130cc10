format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/private_fedavg_entropy
device: auto
tensorboard: false
strategy:
  lr: 0.05
  epochs: 1
  batch_size: 10
  shuffle: true
  name: fedavg
  _target_: fedsim.strategies.fedavg.FedAvg
  client:
    _target_: fedsim.clients.sgd.FedAvgClient
  clip: auto
  server_lr: 1.0
  weight_decay: 0.0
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
  _target_: fedsim.data.readers.table.Csv
  path: HERE/tables/table.csv
  client: site
  target: y
  features:
  - x
  - z
  - arm
  exclude: []
  categorical: []
  columns: null
  task: auto
  positive: null
  na_values: {}
  missing: impute
  test_path: null
  delimiter: null
  decimal: null
  thousands: null
  encoding: null
  header_line: null
  sheet: null
  date_format: null
privacy:
  _target_: fedsim.privacy.settings.Privacy
  epsilon: 8
  delta: 1.0e-05
  unit: auto
  trust: central
  bands: auto
  memory_mb: 1024
  noise_source: entropy
  mechanism: gaussian
