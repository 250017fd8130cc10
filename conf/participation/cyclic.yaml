# Fixed groups of at most per_round clients take turns
defaults: [all, _self_]
_target_: fedsim.participation.Cyclic
per_round: null  # the number of clients in a round, or its mean; null is a tenth of them
