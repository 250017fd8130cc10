format: 1
workdir: HERE
seed: 0
rounds: 4
evaluate_every: 1
out: stopped/sites_small_private_dp_sgd
init: null
device: auto
tensorboard: false
strategy:
  name: dp_sgd
  _target_: fedsim.strategies.dp_sgd.DpSgd
  client:
    _target_: fedsim.clients.dp_sgd.DpSgdClient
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
  cluster: HERE/small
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
  test_fraction: 0.2
  validation_fraction: 0.0
  scale: standard
  public:
    x:
      center: 50
      scale: 10
    y:
      center: 0
      scale: 2
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/small/sites
  client: null
  target: y
  formula: null
  features:
  - x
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
  epsilon: 4.0
  delta: 1.0e-05
  unit: auto
  trust: central
  colluders: 1
  bands: auto
  memory_mb: 1024
  noise_source: entropy
  scale_share: auto
  score_share: auto
  mechanism: gaussian
