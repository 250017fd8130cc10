# Like cyclic, but each client joins a group at random, which amplifies privacy
defaults: [all, _self_]
_target_: fedsim.participation.BallsInBins
per_round: null  # the number of clients in a round, or its mean; null is a tenth of them
