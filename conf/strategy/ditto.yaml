# Ditto: each client trains a model of its own, which is pulled towards FedAvg's
defaults: [_local_sgd, _self_]
name: ditto
_target_: fedsim.strategies.personal.ditto.Ditto
client:
  _target_: fedsim.clients.personal.ditto.DittoClient
mu: 0.1  # the strength of the pull, which is the paper's lambda; 0 trains each client alone
personal_lr: null  # the learning rate of a client's own model; null takes lr

_about_:
  rank: 55
  suits:
    least_squares: {lr: [0.01, 0.03, 0.1, 0.3], mu: [0.1, 1]}
    trained: {lr: [0.01, 0.03, 0.1, 0.3], mu: [0.1, 1]}
