# A fixed number of clients, drawn afresh each round
defaults: [all, _self_]
_target_: fedsim.participation.Uniform
per_round: null  # null is a tenth of the clients
