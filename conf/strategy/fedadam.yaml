# Federated averaging with Adam on the server
defaults: [fedavg, _self_]
name: fedadam
_target_: fedsim.strategies.fedavg.FedAdam
server_lr: 0.01
beta1: 0.9
beta2: 0.99
tau: 0.001  # added to the root of the second moment
