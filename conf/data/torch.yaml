# @package _global_
# Your own torch Dataset or (x, y) pair, or a dict with one for each client
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: auto

data:
  _target_: fedsim.data.readers.factory.TorchData
  factory: ???  # module.function, which gives the data and takes no arguments
  task: auto  # auto (integers and text are classes), regression or classification
  scale: none  # the model gets the values as the data set gives them
