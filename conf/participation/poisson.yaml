# Each client joins by its own coin, so per_round is a mean
defaults: [all, _self_]
_target_: fedsim.participation.Poisson
per_round: null  # the number of clients in a round, or its mean; null is a tenth of them
