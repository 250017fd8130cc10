# Fully connected layers with ReLUs
_target_: fedsim.models.zoo.mlp
hidden: [128]  # the widths of the hidden layers
