format: 1
workdir: HERE
seed: 0
rounds: 100
evaluate_every: 5
out: HERE/comparison/runs/local_c9d05b8e26ba
device: auto
tensorboard: false
strategy:
  lr: 0.05
  epochs: 1
  batch_size: 10
  shuffle: true
  name: local
  _target_: fedsim.strategies.baselines.Local
  client:
    _target_: fedsim.clients.baselines.LocalClient
  ridge: auto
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
  path: HERE/table.csv
  client: site
  target: y
  features: null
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
  _target_: fedsim.privacy.settings.no_privacy
