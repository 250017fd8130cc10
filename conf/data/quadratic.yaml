# @package _global_
# Generated: the noisy quadratic on which Clip21-SGD stalls, when strategy.batch_size=1
defaults:
  - _common@data
  - _self_
  - override /strategy: clip21_sgd2m
  - override /model: quadratic

data:
  _target_: fedsim.data.synthetic.Quadratic
  clients: 16  # the number of clients
  test_fraction: 0.0
  scale: none
