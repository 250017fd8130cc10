# Equal shares, at random
_target_: fedsim.data.partition.Iid
clients: 100
shuffle: true  # false deals the rows in file order
seed: null  # null follows the run's seed
