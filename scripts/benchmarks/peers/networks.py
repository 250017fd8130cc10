"""The workloads' models and rows, in plain torch."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.results import Tensors
from benchmarks.workloads import CLASSES, HIDDEN, IMAGE, PIXELS


def network(model: str, tensors: Tensors | None = None, channels_last: bool = True) -> nn.Module:
    module = _layers(model)
    if tensors is not None:
        module.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    # On a CPU, convolutions and above all pooling are faster in this layout.
    return module.to(memory_format=torch.channels_last) if channels_last else module


def tensors_of(module: nn.Module) -> Tensors:
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


@cache
def rows(path: Path, model: str) -> tuple[Tensor, Tensor, list[int]]:
    """The training rows' x and y, and how many each client has."""
    with np.load(path) as file:
        train = ~file["is_test"]
        x, y, sizes = (
            file["x"][train],
            file["y"][train],
            np.bincount(file["client"][train]).tolist(),
        )
    x = x.reshape(-1, *IMAGE) if model == "cnn" else x
    return torch.from_numpy(x), torch.from_numpy(y), sizes


@cache
def clients(path: Path, model: str) -> list[tuple[Tensor, Tensor]]:
    x, y, sizes = rows(path, model)
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def _layers(model: str) -> nn.Module:
    if model == "linear":
        return nn.Linear(PIXELS, CLASSES)
    if model == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES)
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, CLASSES)),
    )
