# Federated averaging with a pull towards the server's model
defaults: [fedavg, _self_]
name: fedprox
mu: 0.01  # the strength of the pull
