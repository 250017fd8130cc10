allow_rows: false
allow_scores: false
approval: auto
budget: null
data:
  client: null
  exclude: null
  factory: null
  path: rows.csv
  transform: null
format: 1
methods: null
min_cell: 5
modules: []
name: a
roster: null
server: 127.0.0.1:8443
