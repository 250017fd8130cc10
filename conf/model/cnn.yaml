# Two pooled 5x5 convolutions and a linear layer
_target_: fedsim.models.zoo.cnn
