format: 1
workdir: HERE
seed: 0
rounds: 12
evaluate_every: 1
out: stopped/fedem_binomial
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
  starts: 3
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
  _target_: fedsim.privacy.settings.no_privacy
