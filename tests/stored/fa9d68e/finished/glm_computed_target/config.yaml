format: 1
workdir: HERE
seed: 0
rounds: 100
evaluate_every: 5
out: stopped/glm_computed_target
init: null
device: auto
tensorboard: false
strategy:
  name: glm
  _target_: fedsim.strategies.glm.Glm
  client:
    _target_: fedsim.clients.glm.GlmClient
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
  _target_: fedsim.runtimes.local.LocalRuntime
  nodes: 1
  state_mb: 256
data:
  split: rows
  split_seed: 0
  test_fraction: 0
  validation_fraction: 0.0
  scale: standard
  public: {}
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/tables/table.csv
  client: site
  target: ill
  formula: I(1-ill)~x+arm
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
