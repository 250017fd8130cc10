"""The built-in modules."""

import warnings
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, NonNegative


class Linear(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.flatten = nn.Flatten()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Initializing zero-element")  # an intercept alone
            self.layer = nn.Linear(inputs, outputs)


class NonconvexLogistic(nn.Module):
    def __init__(self, inputs: int, outputs: int, strength: NonNegative) -> None:
        super().__init__()
        self.layer, self.strength = nn.Linear(inputs, outputs, bias=False), strength
        nn.init.zeros_(self.layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(1))

    def penalty(self, parameters: Tensor) -> Tensor:
        """Added to the loss. It takes a row of trainable parameters for each client."""
        squares = parameters.square()
        return self.strength * (squares / (1 + squares)).sum(1)


class Quadratic(nn.Module):
    """With target 0, the loss of a row ξ is ‖θ + ξ/2‖², whose gradient is 2θ + ξ."""

    def __init__(self) -> None:
        super().__init__()
        self.point = nn.Linear(1, 2, bias=False)
        self.point.weight.data = torch.tensor([[0.0], [-1.0]])

    def forward(self, x: Tensor) -> Tensor:
        return 2**0.5 * (self.point(x.new_ones(len(x), 1)) + x / 2).norm(dim=1)


def mlp(inputs: int, outputs: int, hidden: list[Count]) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    widths = [inputs, *hidden]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """5×5 convolutions of 16 and 32 channels, each pooled, and one linear layer."""
    channels, height, width = image_shape(input_shape, "cnn", least=16)
    area = (((height - 4) // 2 - 4) // 2) * (((width - 4) // 2 - 4) // 2)
    # Pooling before the ReLU gives the same values as after it, for a quarter of the work.
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * area, outputs)),
    )


def image_shape(shape: tuple[int, ...], name: str, least: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(
            f"model={name} needs images of at least {least}×{least}, but a row has shape {shape}. "
            "Use model=mlp, or for flattened images give data.shape=[CHANNELS,HEIGHT,WIDTH]."
        )
    return shape
