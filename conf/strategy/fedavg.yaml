# Federated averaging
defaults: [_local_sgd, _self_]
name: fedavg
_target_: fedsim.strategies.sgd.fedavg.FedAvg
client:
  _target_: fedsim.clients.sgd.FedAvgClient
clip: auto  # the bound on the norm of a client's change, or adaptive, which begins at strategy.clip_start; auto clips only under privacy, to 0.1
server_lr: 1.0  # the server's learning rate
weight_decay: 0.0  # the share of each parameter that the server takes off in a round

_about_:
  rank: 30
  suits:
    least_squares: {lr: [0.01, 0.03, 0.1, 0.3]}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
    private: {lr: [0.03, 0.1, 0.3], clip: [0.03, 0.3, 3]}
