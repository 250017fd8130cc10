# VGG-16's convolutions and one linear layer, for images of 32x32 or more
_target_: fedsim.models.zoo.vgg16
norm: auto  # batch or group normalisation; auto takes group under privacy and for dp_sgd
