"""The built-in modules."""

import math
import warnings
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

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


# -- Deep networks for small images.

Norm = Literal["batch", "group"]


def resnet20(input_shape: tuple[int, ...], outputs: int, norm: Norm) -> nn.Module:
    """He et al. 2016, with shortcuts that have no parameters."""
    channels = image_shape(input_shape, "resnet20", least=8)[0]
    layers: list[nn.Module] = [_convolution(channels, 16, norm), nn.ReLU()]
    for before, after in ((16, 16), (16, 32), (32, 64)):
        layers += [_Residual(width, after, norm) for width in (before, after, after)]
    return _classifier(layers, 64, outputs)


def vgg16(input_shape: tuple[int, ...], outputs: int, norm: Norm) -> nn.Module:
    """The thirteen convolutions of Simonyan and Zisserman 2015, each normalised."""
    channels = image_shape(input_shape, "vgg16", least=32)[0]
    layers: list[nn.Module] = []
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += [_convolution(channels, width, norm), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return _classifier(layers, channels, outputs)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, norm: Norm) -> None:
        super().__init__()
        self.added = after - before
        self.first = _convolution(before, after, norm, stride=2 if self.added else 1)
        self.second = _convolution(after, after, norm)

    def forward(self, x: Tensor) -> Tensor:
        out = self.second(self.first(x).relu())
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return (out + x).relu()


def _convolution(before: int, after: int, norm: Norm, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(
        convolution, nn.BatchNorm2d(after) if norm == "batch" else nn.GroupNorm(8, after)
    )


def _classifier(layers: list[nn.Module], channels: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)
    )


def convnet(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Pairs of 3×3 convolutions of 32, 64 and 128 channels, each pair pooled; one linear layer."""
    channels, height, width = image_shape(input_shape, "convnet", least=8)
    layers: list[nn.Module] = []
    for after in (32, 64, 128):
        layers += [nn.Conv2d(channels, after, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(after, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        channels = after
    area = (height // 8) * (width // 8)
    layers += [nn.Flatten(), nn.Linear(channels * area, outputs)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # torch's default fades out over six layers
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.Sequential(*layers)


# -- Small models for token ids. Each gives one prediction a row, or one for each token.

PADDING = 0  # ids after a row's last other one


class _TokenModel(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: int,
        width: int,
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise InputError(
                f"This model takes a sequence of ids, not rows of shape {input_shape}."
            )
        self.by_token = target_shape == input_shape
        if self.by_token:
            outputs = classes if classes and classes > 2 else 1
        elif classes and classes > 2:
            outputs = classes * math.prod(target_shape)
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, outputs)

    def predict(self, states: Tensor, x: Tensor) -> Tensor:
        """A row's prediction comes from its last token that isn't padding."""
        if self.by_token:
            return self.head(states)
        last = ((x != PADDING) * torch.arange(x.shape[1], device=x.device)).amax(1)
        return self.head(states[torch.arange(len(x), device=x.device), last])


class Lstm(_TokenModel):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: Count,
        width: Count,
        layers: Count,
    ) -> None:
        super().__init__(input_shape, target_shape, outputs, classes, vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.predict(self.lstm(self.embedding(x))[0], x)


class Transformer(_TokenModel):
    """A token sees only those before it, so that next tokens can be the labels."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: Count,
        width: Count,
        layers: Count,
        heads: Count,
    ) -> None:
        super().__init__(input_shape, target_shape, outputs, classes, vocabulary, width)
        if width % heads:
            raise InputError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.positions = nn.Parameter(0.1 * torch.randn(input_shape[0], width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        states = self.embedding(x) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.predict(self.norm(states), x)
