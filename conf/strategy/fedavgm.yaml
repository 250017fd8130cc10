# Federated averaging with momentum on the server
defaults: [fedavg, _self_]
name: fedavgm
_target_: fedsim.strategies.sgd.fedavg.FedAvgM
server_lr: 0.3
momentum: 0.9  # the server's momentum
