# Like cyclic, but each joins a group at random, which under privacy is secret and amplifies it
defaults: [all, _self_]
_target_: fedsim.participation.BallsInBins
per_round: null  # null is a tenth of the clients
