# The BISR paper's ConvNet: six 3x3 convolutions and a linear layer
_target_: fedsim.models.zoo.convnet
