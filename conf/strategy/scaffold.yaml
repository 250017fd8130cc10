# SCAFFOLD: federated averaging, with control variates that undo the clients' drift
defaults: [_local_sgd, _self_]
name: scaffold
_target_: fedsim.strategies.sgd.scaffold.Scaffold
client:
  _target_: fedsim.clients.sgd.scaffold.ScaffoldClient
server_lr: 1.0  # the server's learning rate

_about_:
  rank: 32
  suits:
    least_squares: {lr: [0.01, 0.03, 0.1, 0.3]}
    trained: {lr: [0.01, 0.03, 0.1, 0.3]}
