# @package _global_
# Q-aggregation on FEMNIST's writers, with more rounds and a small grid
defaults: [qagg_femnist, _qagg_tuned]
