# NumPy arrays in an npz file: x, y and, if it has them, client ids and test rows
defaults:
  - _common
  - _self_

_target_: fedsim.data.arrays.npz.Npz
path: ???  # the npz file
keys:  # for arrays with other names; x_train, y_test and the like can be set too
  x: null  # the name of the array of inputs
  y: null  # the name of the array of labels
  client: null  # the name of the array of client ids
  is_test: null  # the name of the array that is true for test rows
shape: null  # the shape of one row, such as [1,28,28]
task: auto  # regression or classification; auto takes integers and text as classes
client_file: null  # a file (npz, npy or text) with each row's client id, in the rows' order
