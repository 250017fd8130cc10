# Federated averaging with Adam on the server
defaults: [fedavg, _self_]
name: fedadam
_target_: fedsim.strategies.sgd.fedavg.FedAdam
server_lr: 0.01
beta1: 0.9  # the decay of Adam's first moment
beta2: 0.99  # the decay of its second moment
tau: 0.001  # added to the root of the second moment
