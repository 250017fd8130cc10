"""The built-in modules."""

from itertools import pairwise

from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.settings import Count


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(1))


def mlp(inputs: int, outputs: int, hidden: list[Count]) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    widths = [inputs, *hidden]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """5×5 convolutions of 16 and 32 channels, each pooled, and one linear layer."""
    channels, height, width = _image(input_shape, "cnn", least=16)
    area = (((height - 4) // 2 - 4) // 2) * (((width - 4) // 2 - 4) // 2)
    # Pooling before the ReLU gives the same values as after it, for a quarter of the work.
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * area, outputs)),
    )


def _image(shape: tuple[int, ...], name: str, least: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(
            f"model={name} needs images of at least {least}×{least}, but a row has shape {shape}. "
            "Use model=mlp, or for flattened images give data.shape=[CHANNELS,HEIGHT,WIDTH]."
        )
    return shape
