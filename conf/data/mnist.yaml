# @package _global_
# MNIST's 70,000 handwritten digits, through torchvision
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: iid
  - override /model: cnn
  - override /participation: uniform

data:
  _target_: fedsim.data.arrays.images.Mnist
  path: data  # torchvision's root folder
  download: false  # true fetches the data set if it isn't there
  client_file: null  # a file (npz, npy or text) with each row's client id, in the rows' order
  keys:
    client: null  # the name of the array of ids in an npz client_file
  scale: none  # the images are already normalised, by public constants
