format: 1
workdir: HERE
seed: 0
rounds: 3
evaluate_every: 0
out: private
init: null
device: auto
tensorboard: false
strategy:
  name: dp_sgd
  _target_: fedsim.strategies.sgd.dp_sgd.DpSgd
  client:
    _target_: fedsim.clients.sgd.dp_sgd.DpSgdClient
  lr: 0.1
  clip: 1.0
  momentum: 0.0
  weight_decay: 0.0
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
  public:
    ward:
    - a
    - b
    sbp:
      center: 130
      scale: 20
  transform: null
  _target_: fedsim.data.tables.reader.Csv
  path: HERE/ana/sites
  client: null
  target: sbp
  formula: sbp ~ ward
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
  _target_: fedsim.privacy.settings.Privacy
  epsilon: 1
  delta: 1.0e-05
  unit: auto
  trust: local
  colluders: 1
  bands: auto
  memory_mb: 1024
  noise_source: entropy
  scale_share: auto
  score_share: auto
  mechanism: gaussian
edition: 2
