# IFCA: a few models of any kind, of which each client trains the one that fits it best
defaults: [_local_sgd, _self_]
name: ifca
_target_: fedsim.strategies.personal.ifca.Ifca
client:
  _target_: fedsim.clients.personal.ifca.IfcaClient
components: 3  # the number of models
restarts: 4  # the number of starts, which run side by side; each costs as much as a run

_about_:
  rank: 45
  suits:
    least_squares: {lr: [0.01, 0.03, 0.1, 0.3], components: [2, 4]}
    trained: {lr: [0.01, 0.03, 0.1, 0.3], restarts: 1}
