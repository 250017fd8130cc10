# Any partitioner of flwr-datasets (the datasets extra)
_target_: fedsim.data.partition.Flower
partitioner: ???  # a class of flwr_datasets.partitioner, or module.Class
clients: null  # its num_partitions; null gives 100 to a class that takes one
options: {}  # its other arguments, as in partition.options.alpha=0.5
seed: null  # fixes the partition; null takes the run's seed
