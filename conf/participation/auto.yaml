# Everyone, or per_round of them, drawn as privacy=auto finds best and otherwise as for cyclic
defaults: [all, _self_]
_target_: fedsim.participation.auto
per_round: null  # null is everyone
