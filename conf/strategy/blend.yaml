# Baseline: a blend of each client's local model and the global one, chosen on validation rows
defaults: [_local_sgd, _self_]
name: blend
_target_: fedsim.strategies.personal.weighted.Personal
client:
  _target_: fedsim.clients.personal.weighted.PersonalClient
targets: null  # the clients that get a model of their own; null is all
blend: true  # whether weights may be blended with the local and the global ones
folds: 5  # the folds of the training rows for validation; a model trained by rounds holds out one
ridge: auto  # the penalty of a linear regression; auto chooses it
warm_share: 0.75  # the share of the rounds before personal models branch off, except in linear regression

_about_:
  rank: 50
  suits:
    least_squares: {}
  charts: []  # its weights say nothing of who is like whom
