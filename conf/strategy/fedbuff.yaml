# FedBuff: asynchronous training, in which the server steps once a few updates have arrived
defaults: [_local_sgd, _self_]
name: fedbuff
_target_: fedsim.strategies.sgd.fedbuff.FedBuff
client:
  _target_: fedsim.clients.sgd.fedbuff.FedBuffClient
concurrency: null  # how many clients train at once; null is all, up to 100
buffer: null  # the updates in a step of the server; null is a third of the concurrency, up to 10
server_lr: 1.0  # the server's learning rate
staleness: 0.5  # an update that is s steps old is divided by (1 + s) to this power
