"""Choosing a kernel for a module, by a trial against the plain loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim.base.devices import seeded
from fedsim.models.network import Network
from fedsim.training.dense import DenseKernel
from fedsim.training.kernels import Batch, BatchedKernel, Kernel, PlainKernel

# The fastest first. A `forward` that calls `view` on an image needs the ordinary layout.
KERNELS: list[Callable[[Network], Kernel]] = [
    DenseKernel,
    lambda network: BatchedKernel(network, channels_last=True),
    lambda network: BatchedKernel(network, channels_last=False),
]


def fastest_kernel(network: Network) -> Kernel:
    """The first kernel that agrees with the loop on a trial batch.

    A module can defeat batching in ways that no inspection would find: by mixing rows, by using
    a layer's weight directly, by drawing random numbers. The trial finds most of them.
    """
    if "batched" not in network.kernels:
        network.kernels["batched"] = _first_that_agrees(network)
    return network.kernels["batched"]


def _first_that_agrees(network: Network) -> Kernel:
    loop = PlainKernel(network)
    expected = _trial(loop)
    for make in KERNELS:
        try:
            kernel = make(network)
            error = (_trial(kernel) - expected).norm()
        except Exception:  # whatever the reason, the loop can run what this can't
            continue
        if error <= 1e-3 * expected.norm():
            return kernel
    return loop


def trial_rows(network: Network, count: int) -> Tensor:
    """Of both signs and unequal sizes, with some zeros, and in no order."""
    x = torch.randn(count, *network.schema.shape)
    sizes = torch.tensor([1.0, 4.0, 0.3]).repeat(count)[:count]
    return x * (x.abs() > 0.3) * sizes.view(-1, *[1] * (x.dim() - 1))


def _trial(kernel: Kernel) -> Tensor:
    """Two clients' gradients on random rows, with the dropout layers switched off."""
    network, module = kernel.network, kernel.module
    dropouts = [(m, m.p) for m in module.modules() if type(m) in (nn.Dropout, nn.Dropout2d)]
    with seeded(0, network.device), torch.device(network.device):
        at = network.tensor(network.initial).repeat(2, 1)
        at[:, : network.trainable] *= 1 + 0.1 * torch.randn(2, network.trainable)
        at[:, : network.trainable] += 0.01 * torch.randn(2, network.trainable)
        classes = network.schema.classes
        y = torch.randint(len(classes), (2, 3)) if classes else torch.randn(2, 3)
        weights = torch.tensor([[1.0, 1.0, 1.0], [1.0, 1.0, 0.0]])
        batch = Batch(trial_rows(network, 6).unflatten(0, (2, 3)), y, weights, [3, 2], [1, 2])
        gradients = torch.zeros_like(at)
        try:
            for layer, _ in dropouts:
                layer.p = 0.0  # type: ignore[assignment]
            kernel.add_gradients(network.stack(at), batch, network.stack(gradients), 1.0)
        finally:
            for layer, p in dropouts:
                layer.p = p
    return gradients
