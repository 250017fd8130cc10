# This file is the site's own. Restart `fedsim cluster node` after changing it.
format: $format
name: '$name'
server: '$address'

# Keys of the `data` group: `fedsim list data=csv` shows them. A run can't change those set here.
# Only you can set how cells are read, as with na_values, and split_seed or split: last:COLUMN.
data:
  path: null  # this site's file, or folder of files; relative to this folder
  factory: null  # in place of path, for data=torch: module.function, installed or in this folder
  transform: null  # module.function that augments training rows; a run can't name its own
  client: null  # the column that says whose row it is; null makes the whole site one client
  exclude: null  # columns that no run may train on, such as [name, address]

# Unless it has a budget, the node refuses a run in which a level, a class, a column, an interaction,
# a batch or a split singles out fewer rows than this, or that has too many coefficients for its
# rows. It sends no minimum or maximum. That stops accidents; only a budget stops a determined
# analyst. null switches these rules off.
min_cell: 5

# The methods that may run, such as [describe, glm, cox]. null allows all.
methods: null

# true lets the node send embeddings, and other results for each client, as qagg and ifca need,
# and the levels of a column that looks as if it names rows.
allow_rows: false

# true lets the node send the sums for a private run's scores where the server adds the noise.
allow_scores: false

# For all runs together, such as {epsilon: 8, delta: 1.0e-5, unit: example}; unit may be client.
# The node then answers only runs in which it adds the noise. Set data.target above as well.
# With a roster, `colluders: 1` in it counts the other sites' noise too, but for that many sites.
budget: null

# manual holds each run until you let it go on, with `fedsim cluster approve`.
approval: auto

# For secure sums: a line `NAME: KEY` for every site, this one included. `fedsim cluster check`
# shows each site's line. With a roster the node answers only runs with runtime.secure=true.
roster: null

# Modules of your own, installed or in this folder, whose strategies and models a run may name.
modules: []
