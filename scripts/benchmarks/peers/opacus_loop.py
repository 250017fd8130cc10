"""Opacus's own training loop. Batches are indexed from tensors, as a DataLoader is slower."""

import time
from pathlib import Path
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from benchmarks.peers import large, networks
from benchmarks.results import Result, Tensors
from benchmarks.workloads import CLIP, LR


def run(
    path: Path, model: str, start: Tensors, rounds: int, batch: int, noise: float, ghost: bool
) -> Result:
    """`batch` is a mean, as each row is drawn by its own coin."""
    # Opacus unfolds a convolution's inputs by their strides, and assumes the usual layout.
    network = networks.network(model, start, channels_last=False)
    return _steps(network, *networks.rows(path, model)[:2], rounds, batch, noise, ghost)


def run_large(path: Path, start: Tensors, *how: Any) -> Result:
    return _steps(large.network("lora", path, start), *networks.rows(path, "lora")[:2], *how)


def _steps(
    network: torch.nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    rounds: int,
    batch: int,
    noise: float,
    ghost: bool,
) -> Result:
    trained = [p for p in network.parameters() if p.requires_grad]
    sgd, loss = torch.optim.SGD(trained, LR), torch.nn.CrossEntropyLoss()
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
