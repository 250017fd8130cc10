"""One gradient computation for many clients: by the module's own `forward`."""

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fedsim.models.network import Network, Stack
from fedsim.training.feed import Batch
from fedsim.training.layers import BATCHED_LAYERS, BatchedDropout, BatchedSequential, Context, Step


class Kernel(ABC):
    keeps_rows_apart = True  # or only clients, so that a client's rows may act on each other
    skips_lone_rows = False  # as the plain loop does, where BatchNorm can't take a batch of one
    chunks = 1  # of activations in one pass

    def __init__(self, network: Network) -> None:
        self.network, self.module = network, network.module

    @abstractmethod
    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        """Add `factor` times each client's gradient to its row of `into`, which may be `at`.

        A buffer gets its change, with no factor. Returns each client's weighted loss.
        """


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
        for name, child in list(module._modules.items()):
            if child is not None:
                setattr(module, name, self._swapped(child))
        if type(module) is nn.Sequential:
            module.__class__ = BatchedSequential
        return module

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        step = self.context.step = Step(at, batch.x.shape[1], batch.real_rows, batch.seeds)
        losses = self.network.objective.losses(
            self.module(batch.x.flatten(0, 1)), batch.y.flatten(0, 1)
        )
        losses = losses.view_as(batch.weights).to(batch.weights.dtype)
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
