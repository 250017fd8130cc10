# A fixed number of clients, drawn afresh each round
defaults: [all, _self_]
_target_: fedsim.participation.Uniform
per_round: null  # the number of clients in a round, or its mean; null is a tenth of them
