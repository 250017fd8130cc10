# @package _global_
# The same at the paper's five budgets, with more rounds and wider grids
defaults: [clip21_mnist_cnn, _local_dp_full]
