# Baseline: a blend of each client's local model and the global one, chosen on validation rows
defaults: [_local_sgd, _self_]
name: blend
_target_: fedsim.strategies.personal.Personal
client:
  _target_: fedsim.clients.personal.PersonalClient
targets: null  # the clients that get a model of their own; null is all
blend: true  # whether weights may be blended with the local and the global ones
folds: 5  # of the training rows, for validation; models trained by rounds hold out one
ridge: auto  # linear regression's penalty
warm_share: 0.75  # other models: the share of the rounds before the personal models branch off

_about_:
  rank: 50
  suits:
    least_squares: {}
  charts: []  # its weights say nothing of who is like whom
