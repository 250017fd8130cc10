# Uneven mixes of classes, and uneven sizes
_target_: fedsim.data.partition.Dirichlet
clients: 100
alpha: 0.5  # smaller is more uneven
seed: null  # null follows the run's seed
