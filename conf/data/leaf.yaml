# @package _global_
# LEAF's JSON files, such as FEMNIST, Shakespeare and Sent140; each user is a client
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg

data:
  _target_: fedsim.data.readers.leaf.Leaf
  path: ???  # a folder with train/ and test/; or a file, a folder of files or a glob
  test_path: null  # test rows that are kept elsewhere
  shape: null  # of one row, such as [1,28,28]
  task: auto  # auto (integers and text are classes), regression or classification
