split: rows  # what is held out: rows, clients, last:COLUMN, client:NAME or, to compare, each_client
split_seed: 0  # apart from seed, so that runs with other seeds share the split
test_fraction: 0.2  # not used where the data come with test rows, or one client is left out
validation_fraction: 0.0  # of the rows that are left for training
scale: standard  # standard (centre and scale), unit_rows (each row to norm 1) or none
public: {}  # scales and levels to use in place of the rows' own: {age:{center:55,scale:10},sex:[f,m]}
transform: null  # module.function, from a training row's tensor to an augmented one
