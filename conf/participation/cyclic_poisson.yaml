# Fixed groups take turns, and each member joins by its own coin, which amplifies privacy=band_mf
defaults: [all, _self_]
_target_: fedsim.participation.CyclicPoisson
per_round: null  # the number of clients in a round, or its mean; null is a tenth of them
