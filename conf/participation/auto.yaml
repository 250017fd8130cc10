# Everyone, or per_round clients, sampled as privacy=auto finds best and otherwise as for cyclic
defaults: [all, _self_]
_target_: fedsim.participation.auto
per_round: null  # the number of clients in a round; null is everyone
