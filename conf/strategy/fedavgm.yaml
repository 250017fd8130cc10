# Federated averaging with momentum on the server
defaults: [fedavg, _self_]
name: fedavgm
_target_: fedsim.strategies.sgd.fedavg.FedAvgM
server_lr: 0.3
momentum: 0.9  # the server's momentum

_about_:
  rank: 31
  suits:
    private: {lr: [0.03, 0.1, 0.3], clip: [0.03, 0.3, 3]}
