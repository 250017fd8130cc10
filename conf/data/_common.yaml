split: rows  # what is held out: rows, clients, last:COLUMN, client:NAME or, to compare, each_client
split_seed: 0  # fixes the split, so that runs with different seeds share it
test_fraction: 0.2  # the share held out for testing, unless the data come with test rows or a client is left out
validation_fraction: 0.0  # the share of the training rows held out for validation
scale: standard  # standard centres and scales columns, unit_rows gives rows norm 1, and none does nothing
public: {}  # scales and levels to use in place of the rows' own, as in {age:{center:55,scale:10},sex:[f,m]}, or a YAML file of them
transform: null  # a module.function that augments a training row
