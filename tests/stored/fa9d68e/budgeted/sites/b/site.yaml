allow_rows: false
allow_scores: false
approval: auto
budget:
  delta: 1.0e-05
  epsilon: 4
  unit: example
data:
  client: site
  exclude: null
  factory: null
  features:
  - x
  - z
  - arm
  path: rows.csv
  target: ill
  transform: null
format: 1
methods: null
min_cell: 5
modules: []
name: b
roster: null
server: 127.0.0.1:8443
