format: 1
workdir: HERE
seed: 0
rounds: 16
evaluate_every: 0
out: stopped/private_fedem_bounds_entropy
init: null
device: auto
tensorboard: false
strategy:
  name: fedem
  _target_: fedsim.strategies.fedem.FedEm
  client:
    _target_: fedsim.clients.fedem.FedEmClient
  family: auto
  components: 2
  max_components: 8
  starts: 32
  patience: 2
  tolerance: 1.0e-09
  learn_weights: true
  sigma: null
  start_radius: null
  exchange: rounds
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
  public:
    x:
      low: 20
      high: 80
    z:
      low: -3
      high: 3
    arm:
    - high
    - low
    - none
    y:
      low: -8
      high: 8
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/tables/table.csv
  client: home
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
  _target_: fedsim.privacy.settings.Privacy
  epsilon: 8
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
