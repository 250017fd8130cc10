# Any stock Flower strategy, with one client a node
defaults: [_local_sgd, _self_]
name: flower
_target_: fedsim.strategies.sgd.stock.Stock
client:
  _target_: fedsim.clients.sgd.stock.StockClient
stock: FedAvg  # a class of flwr.serverapp.strategy, or module.Class
options: {}  # its arguments, as in strategy.options.fraction_train=0.1
