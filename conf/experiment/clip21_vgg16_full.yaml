# @package _global_
# The same for 50 epochs, tuned, over clip norms; it needs a GPU
defaults: [clip21_vgg16, _deep_full]
