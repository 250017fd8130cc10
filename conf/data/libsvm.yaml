# @package _global_
# A file in LIBSVM's format, plain or compressed
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: iid

data:
  _target_: fedsim.data.arrays.libsvm.Libsvm
  path: ???  # the file
  test_path: null  # separate test rows, in the same form as path
  task: auto  # regression or classification; auto takes whole numbers as classes
