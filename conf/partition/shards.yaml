# Rows are sorted by label and cut into shards, and each client gets a few
_target_: fedsim.data.partition.Shards
clients: 100  # the number of clients
per_client: 2  # the number of shards for each client
seed: null  # fixes the partition; null takes the run's seed
