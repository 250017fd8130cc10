format: 1
workdir: HERE
seed: 0
rounds: 9
evaluate_every: 0
out: stopped/secure_private_glm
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
  _target_: fedsim.runtimes.deployment.FlowerRuntime
  cluster: HERE/masked
  nodes: 2
  secure: true
  sites:
  - a
  - b
  - c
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
    ill:
    - 0
    - 1
  transform: null
  _target_: fedsim.data.readers.table.Csv
  path: HERE/masked/sites
  client: site
  target: ill
  formula: ill~x+z+arm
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
  _target_: fedsim.privacy.settings.Privacy
  epsilon: 8
  delta: 1.0e-05
  unit: auto
  trust: distributed
  colluders: 1
  bands: auto
  memory_mb: 1024
  noise_source: entropy
  scale_share: auto
  score_share: auto
  mechanism: gaussian
