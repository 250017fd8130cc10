"""One gradient computation for many clients: batched where the module allows, else in a loop."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsim.base.devices import seeded
from fedsim.models.network import Network, Stack
from fedsim.training.layers import BATCHED_LAYERS, BatchedDropout, BatchedSequential, Context, Step


@dataclass(frozen=True)
class Batch:
    """The first two axes are clients and rows. A client's padding comes last, with weight 0."""

    x: Tensor
    y: Tensor
    weights: Tensor
    real_rows: list[int]
    seeds: list[int]


class Kernel(ABC):
    def __init__(self, network: Network) -> None:
        self.network, self.module = network, network.module

    @abstractmethod
    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        """Add `factor` times each client's gradient to its row of `into`, which may be `at`.

        The change in a buffer is added as it is. Returns each client's weighted loss.
        """


class PlainKernel(Kernel):
    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        network = self.network
        module = network.module.train()
        counters = {n: b for n, b in module.named_buffers() if n not in network.layout}
        # BatchNorm can't train on a single row.
        fewest = (
            2
            if any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in module.modules())
            else 1
        )
        losses = batch.weights.new_zeros(len(batch.real_rows))
        count = network.trainable_tensors
        for client, rows in enumerate(batch.real_rows):
            if rows < fewest:
                continue
            weights = [tensor[client].detach().requires_grad_() for tensor in at[:count]]
            buffers = [tensor[client].clone() for tensor in at[count:]]
            tensors = dict(zip(network.layout, [*weights, *buffers], strict=True))
            tensors |= {name: counter.clone() for name, counter in counters.items()}
            with seeded(batch.seeds[client], network.device):
                outputs = network.call(tensors, batch.x[client, :rows].clone())
            loss = network.losses(outputs, batch.y[client, :rows]) @ batch.weights[client, :rows]
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            for target, gradient in zip(into, gradients, strict=False):
                target[client].add_(gradient, alpha=factor)
            for target, before, after in zip(into[count:], at[count:], buffers, strict=True):
                target[client] += after - before[client]
            losses[client] = loss.detach()
        return losses


class BatchedKernel(Kernel):
    """Runs the module's own `forward`, with its layers swapped for their batched forms."""

    def __init__(self, network: Network, channels_last: bool) -> None:
        super().__init__(network)
        module = copy.deepcopy(network.module).train()
        named = module.named_parameters()
        places = {id(p): place for place, p in enumerate(p for _, p in named if p.requires_grad)}
        self.context = Context(places, channels_last)
        self.module = self._swapped(module)

    def _swapped(self, module: nn.Module) -> nn.Module:
        batched = BATCHED_LAYERS.get(type(module))
        trains = any(p.requires_grad for p in module.parameters(recurse=False))
        if batched is not None and (trains or batched is BatchedDropout):
            return batched(module, self.context)
        if trains or isinstance(module, nn.modules.batchnorm._BatchNorm):
            raise NotImplementedError(type(module).__name__)
        for name, child in list(module._modules.items()):
            if child is not None:
                setattr(module, name, self._swapped(child))
        if type(module) is nn.Sequential:
            module.__class__ = BatchedSequential
        return module

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        step = self.context.step = Step(at, batch.x.shape[1], batch.real_rows, batch.seeds)
        losses = self.network.losses(self.module(batch.x.flatten(0, 1)), batch.y.flatten())
        losses = losses.view_as(batch.weights)
        leaves = [leaf for _, leaf in step.leaves]
        gradients = torch.autograd.grad(losses, leaves, batch.weights, allow_unused=True)
        with torch.no_grad():
            for (place, _), gradient in zip(step.leaves, gradients, strict=True):
                if place is not None and gradient is not None:
                    into[place].add_(gradient, alpha=factor)
            for place, left, right in step.products:
                add_product(into[place], left, right, factor)
            step.products.clear()
            return torch.linalg.vecdot(losses, batch.weights)


def add_product(into: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """Add factor · leftᵀ right, for each client."""
    if left.shape[1] == 1:  # an outer product, at which baddbmm is slow
        into.addcmul_(left.mT, right, value=factor)
    else:
        into.baddbmm_(left.mT, right, alpha=factor)
