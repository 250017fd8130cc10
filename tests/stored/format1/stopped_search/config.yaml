format: 1
workdir: HERE
seed: 0
rounds: 2000
evaluate_every: 100
out: stopped_search
device: auto
tensorboard: false
strategy:
  name: fedem
  _target_: fedsim.strategies.fedem.FedEm
  client:
    _target_: fedsim.clients.fedem.FedEmClient
  components: auto
  max_components: 3
  starts: 6
  patience: 2
  tolerance: 1.0e-09
  learn_weights: true
  sigma: null
  start_radius: null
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
  _target_: fedsim.data.readers.table.Csv
  path: HERE/table.csv
  client: site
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
