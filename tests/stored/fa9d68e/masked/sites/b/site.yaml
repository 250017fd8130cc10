allow_rows: false
allow_scores: false
approval: auto
budget: null
data:
  client: site
  exclude: null
  factory: null
  path: rows.csv
  transform: null
format: 1
methods: null
min_cell: 5
modules: []
name: b
roster:
  a: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAILzcSzmomWevdUVjrLoN/q9MA0/lhjik/q6JwD0x0KBB
  b: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPsOcVEmI52MX+L1V+23EPUVY4vTJ6s0t+GTVfCmdfLp
  c: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGvnHj5vmsVh7LIF2hT4cxUlgKnuOzt7smT45GxLbR07
server: 127.0.0.1:8443
