# This file is the site's own. Restart `fedsim cluster node` after changing it or the data.
format: $format
name: '$name'
server: null

# Keys of the `data` group: `fedsim list data=csv` shows them. A run can't change those set here.
# Only you can set how cells are read, as with na_values.
data:
  path: null  # this site's file, or folder of files; relative to this folder
  factory: null  # in place of path, for data=torch: module.function, installed or in this folder
  transform: null  # module.function that augments training rows; a run can't name its own
  client: null  # the column that says whose row it is; null makes the whole site one client

# The table that the site publishes, which `fedsim cluster check` shows. No run can use another
# column of the file. While this is null, `fedsim cluster join` writes a draft. A column has:
#   kind: number, category or date
#   levels: the values that are published. Any other is blanked.
#   cuts: where a formula may divide a number, as [40, 65] or {every: 5}
#   rename: NAME, recode: {OLD: NEW}, multiply: 0.01 and add: 0, to agree with the other sites
columns: null

# The column that says which rows are one person's. null takes each row for a person.
person: null

# No answer, alone or with earlier ones, may single out fewer people than this. null switches
# these rules off.
min_cell: 5

# The methods that may run without this site's noise. Training, as by fedavg, can reveal rows, so
# list such a method only if you accept that. meta sends this site's own estimates, without
# masks. null allows all, and [] none.
methods: [describe, glm, cox, mixed, km, meta]

# For all the runs together in which this site adds noise; unit may be client. With `colluders: 1`
# in it, the other sites' noise counts too, but for that many sites. null allows no such run,
# unless its method is listed above.
budget: {epsilon: 8, delta: 1.0e-5, unit: example}

# The methods that may spend that budget. null allows all.
private_methods: null

# true sends sums only under masks, which takes three sites. false lets an analyst see this site's
# own sums, as a study of one or two sites needs.
secure: true

# true lets the node send embeddings, and other results for each client, as qagg and ifca need.
allow_rows: false

# true lets the node send the sums for a private run's scores where the analyst adds the noise.
allow_scores: false

# manual holds each run until you let it go on, with `fedsim cluster approve`.
approval: auto

# Analysts of the charter whom this site doesn't answer.
barred: []

# Modules of your own, installed or in this folder, whose strategies and models a run may name.
modules: []
