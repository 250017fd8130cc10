format: 1
workdir: HERE
seed: 0
rounds: 100
evaluate_every: 5
out: older
init: null
device: auto
tensorboard: false
strategy:
  name: glm
  _target_: fedsim.strategies.regression.glm.Glm
  client:
    _target_: fedsim.clients.regression.newton.GlmClient
  family: auto
  errors: model
  site_intercepts: false
partition:
  _target_: fedsim.data.partition.Natural
model:
  _target_: fedsim.models.zoo.Linear
participation:
  _target_: fedsim.participation.All
  dropout: 0.0
runtime:
  _target_: fedsim.runtimes.deployment.FlowerRuntime
  cluster: HERE/ana
  nodes: 2
  secure: true
  sites:
  - north
  - south
  - west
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
  _target_: fedsim.data.tables.reader.Csv
  path: HERE/ana/sites
  client: null
  target: sbp
  formula: sbp ~ I(age > 60)
  features: null
  exclude: []
  categorical: []
  as_written: []
  level_order: stored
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
edition: 2
