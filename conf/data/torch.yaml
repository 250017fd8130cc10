# @package _global_
# Your own torch Dataset or (x, y) pair, or a dict with one for each client
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: auto

data:
  _target_: fedsim.data.arrays.factory.TorchData
  factory: ???  # a module.function that takes no arguments and returns the data
  task: auto  # regression or classification; auto takes integers and text as classes
  scale: none  # the model gets the values as the data set gives them
  lazy: auto  # true reads rows as they are needed, and false holds them all; auto holds up to 1 GiB
  workers: 0  # the processes that read lazy rows; 0 reads them in the run's own
