# A few runs of rows sorted by label for each client
_target_: fedsim.data.partition.Shards
clients: 100
per_client: 2
seed: null  # null follows the run's seed
