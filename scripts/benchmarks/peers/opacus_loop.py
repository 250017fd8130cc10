"""Opacus's own training loop. Batches are indexed from tensors, as a DataLoader is slower."""

import time
from pathlib import Path

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from benchmarks.peers import networks
from benchmarks.results import Result, Tensors
from benchmarks.workloads import CLIP, LR


def run(
    path: Path, model: str, start: Tensors, rounds: int, batch: int, noise: float, ghost: bool
) -> Result:
    """`batch` is a mean, as each row is drawn by its own coin."""
    x, y, _ = networks.rows(path, model)
    # Opacus unfolds a convolution's inputs by their strides, and assumes the usual layout.
    network = networks.network(model, start, channels_last=False)
    sgd, loss = torch.optim.SGD(network.parameters(), LR), torch.nn.CrossEntropyLoss()
    privacy = {"noise_multiplier": noise, "max_grad_norm": CLIP, "expected_batch_size": batch}
    if ghost:
        module = GradSampleModuleFastGradientClipping(network, max_grad_norm=CLIP)
        optimiser = DPOptimizerFastGradientClipping(sgd, **privacy)
        loss = DPLossFastGradientClipping(module, optimiser, loss)
    else:
        module, optimiser = GradSampleModule(network), DPOptimizer(sgd, **privacy)

    torch.manual_seed(0)
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        rows = (torch.rand(len(y)) < batch / len(y)).nonzero()[:, 0]
        optimiser.zero_grad(set_to_none=True)
        loss(module(x[rows]), y[rows]).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - began)
    return Result(seconds, networks.tensors_of(network))
