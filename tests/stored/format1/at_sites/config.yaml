format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: at_sites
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
  cluster: HERE/cluster
  nodes: 2
  sites:
  - north
  - south
  min_nodes: null
  wait: 120.0
  deadline: 600.0
data:
  split: rows
  split_seed: 0
  test_fraction: 0.25
  validation_fraction: 0.0
  scale: standard
  public: {}
  _target_: fedsim.data.readers.table.Csv
  path: HERE/cluster/sites
  client: null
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
