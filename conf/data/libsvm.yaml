# @package _global_
# A file in LIBSVM's format, plain or compressed
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: iid

data:
  _target_: fedsim.data.readers.libsvm.Libsvm
  path: ???  # the file
  test_path: null  # a file of test rows
  task: auto  # auto (whole numbers are classes), regression or classification
