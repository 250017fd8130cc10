format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/secure_clip21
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
  batch_size: null
  diagnostics: false
  beta: 0.5
  beta_hat: 1.0
partition:
  _target_: fedsim.data.partition.Natural
model:
  _target_: fedsim.models.zoo.Linear
participation:
  _target_: fedsim.participation.All
  dropout: 0.0
runtime:
  _target_: fedsim.runtimes.deployment.FlowerRuntime
  cluster: HERE/masked
  nodes: 2
  secure: true
  sites:
  - a
  - b
  - c
  min_nodes: null
  wait: 120.0
  deadline: 600.0
data:
  split: rows
  split_seed: 0
  test_fraction: 0.2
  validation_fraction: 0.0
  scale: standard
  public: {}
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/masked/sites
  client: site
  target: ill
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
