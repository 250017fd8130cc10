# Uneven mixes of classes, and uneven sizes
_target_: fedsim.data.partition.Dirichlet
clients: 100  # the number of clients
alpha: 0.5  # a smaller value makes the clients more unlike
seed: null  # fixes the partition; null takes the run's seed
