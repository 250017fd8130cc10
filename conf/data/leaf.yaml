# @package _global_
# LEAF's JSON files, such as FEMNIST, Shakespeare and Sent140; each user is a client
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg

data:
  _target_: fedsim.data.arrays.leaf.Leaf
  path: ???  # a folder with train/ and test/, or else a file, a folder of files or a glob
  test_path: null  # separate test rows, in the same form as path
  shape: null  # the shape of one row, such as [1,28,28]
  task: auto  # regression or classification; auto takes integers and text as classes
