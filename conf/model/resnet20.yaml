# The 20-layer residual network for CIFAR-10
_target_: fedsim.models.zoo.resnet20
norm: auto  # batch or group normalisation; auto takes group under privacy and for dp_sgd
