format: 1
workdir: HERE
seed: 0
rounds: 40
evaluate_every: 2
out: stopped/blend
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
  name: blend
  _target_: fedsim.strategies.personal.Personal
  client:
    _target_: fedsim.clients.personal.PersonalClient
  targets: null
  blend: true
  folds: 5
  ridge: auto
  warm_share: 0.75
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
  _target_: fedsim.data.readers.table.Csv
  path: HERE/tables/table.csv
  client: site
  target: y
  formula: null
  features:
  - x
  - z
  - arm
  exclude: []
  categorical: []
  as_written: []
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
