"""Deep networks for small images."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from fedsim.models.zoo import image_shape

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
