# @package _global_
# Your own images, in a folder for each class
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: auto
  - override /model: cnn

data:
  _target_: fedsim.data.arrays.images.ImageFolder
  path: ???  # a folder with a folder for each class, or one with train/ and either test/ or val/
  size: null  # the side of the square to which images are resized and cropped; null keeps them
  client_file: null  # a file (npz, npy or text) with each image's client id, in sorted order
  scale: none  # pixels lie between 0 and 1
  lazy: auto  # true reads rows as they are needed, and false holds them all; auto holds up to 1 GiB
  workers: 0  # the processes that read lazy rows; 0 reads them in the run's own
