format: 2
name: north
server: 127.0.0.1:1
data:
  path: HERE/files/north.csv
  factory: null
  transform: null
  client: null
columns:
  age:
    kind: number
    cuts:
      every: 5
  smoker:
    kind: number
    levels:
    - 0
    - 1
  hiv:
    kind: number
    levels:
    - 0
    - 1
  ward:
    kind: category
    levels:
    - a
    - b
  sbp:
    kind: number
    cuts:
      every: 1
  died:
    kind: number
    levels:
    - 0
    - 1
person: null
min_cell: 5
methods:
- describe
- glm
- cox
- mixed
budget:
  epsilon: 8
  delta: 1.0e-05
  unit: example
private_methods: null
secure: true
allow_rows: false
allow_scores: false
approval: manual
barred: []
modules: []
