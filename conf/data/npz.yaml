# NumPy arrays in an npz file: x, y and, if it has them, client ids and test rows
defaults:
  - _common
  - _self_

_target_: fedsim.data.readers.npz.Npz
path: ???  # the npz file
keys:  # the arrays' names, where they differ; x_train, y_test and the like can be set too
  x: null  # the inputs
  y: null  # the labels
  client: null  # whose row each is
  is_test: null  # true for test rows
shape: null  # of one row, such as [1,28,28]
task: auto  # auto (integers and text are classes), regression or classification
client_file: null  # ids kept apart, in the rows' order: npz, npy, or text with one a line
