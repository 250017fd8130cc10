# @package _global_
# Your own images, in a folder for each class
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg
  - override /partition: auto
  - override /model: cnn

data:
  _target_: fedsim.data.readers.image_folder.ImageFolder
  path: ???  # a folder of the classes' folders; or one with train/, and test/ or val/
  size: null  # images are resized and cropped to a square with this side; null keeps them
  client_file: null  # ids in the sorted order of the images: npz, npy, or text with one a line
  scale: none  # pixels lie between 0 and 1
