format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/private_clip21_local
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
  diagnostics: true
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
  _target_: fedsim.privacy.settings.Privacy
  epsilon: 8
  delta: 1.0e-05
  unit: auto
  trust: local
  colluders: 1
  bands: auto
  memory_mb: 1024
  noise_source: seed
  scale_share: auto
  score_share: auto
  mechanism: gaussian
