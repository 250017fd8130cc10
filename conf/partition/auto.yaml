# The data's own client ids if they have any, and otherwise equal shares at random
_target_: fedsim.data.partition.Auto
clients: null  # the number of clients for data with no ids; null makes 10
seed: null  # fixes the partition; null takes the run's seed
