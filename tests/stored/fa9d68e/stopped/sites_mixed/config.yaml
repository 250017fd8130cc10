format: 1
workdir: HERE
seed: 0
rounds: 100
evaluate_every: 5
out: stopped/sites_mixed
init: null
device: auto
tensorboard: false
strategy:
  name: mixed
  _target_: fedsim.strategies.mixed.Mixed
  client:
    _target_: fedsim.clients.mixed.MixedClient
  reml: true
partition:
  _target_: fedsim.data.partition.Natural
model:
  _target_: fedsim.models.zoo.Linear
participation:
  _target_: fedsim.participation.All
  dropout: 0.0
runtime:
  _target_: fedsim.runtimes.deployment.FlowerRuntime
  cluster: HERE/open
  nodes: 2
  secure: false
  sites:
  - a
  - b
  min_nodes: null
  wait: 120.0
  deadline: 600.0
data:
  split: rows
  split_seed: 0
  test_fraction: 0
  validation_fraction: 0.0
  scale: standard
  public: {}
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/open/sites
  client: site
  target: y
  formula: y~x+arm+(1|client)
  features: null
  exclude: []
  categorical: []
  as_written: []
  columns: null
  task: auto
  positive: null
  na_values: {}
  missing: drop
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
