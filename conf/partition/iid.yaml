# Equal shares, at random
_target_: fedsim.data.partition.Iid
clients: 100  # the number of clients
shuffle: true  # false deals the rows in file order
seed: null  # fixes the partition; null takes the run's seed
