"""The general kernel: `vmap` runs one client's `forward` and loss for many clients at once.

Clients stay apart whatever the module does with its rows, so it may mix them, as BatchNorm does.
"""

import copy
from contextlib import suppress
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedsim.models.network import Network, Stack
from fedsim.training import plain
from fedsim.training.batched import Kernel
from fedsim.training.layers import BATCH_NORM
from fedsim.training.plain import Batch
from fedsim.training.vmap_rules import Rules


class _Loss(nn.Module):
    """A copy of the module with its loss, which may use the parameters too."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self.objective = copy.deepcopy((network.module, network.objective))
        for layer in self.module.train().modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN's packing can't take mapped weights
                vars(layer)["flatten_parameters"] = lambda: None

    def forward(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return self.objective.total(self.module(x), y, weights)


class MappedKernel(Kernel):
    keeps_rows_apart = False
    chunks = 2  # as each pass has a fixed cost of some milliseconds

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._loss = _Loss(network)
        self.module, self._names = self._loss.module, [f"module.{n}" for n in network.layout]
        modules = network.module, self.module
        self._unmapped = [p for each in modules for p in each.parameters() if p.requires_grad]
        # Padding is harmless only where rows are known not to act on each other.
        norms = any(isinstance(layer, BATCH_NORM) for layer in self.module.modules())
        self._pads = network.vetted and not norms

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        """Neighbours whose batches are equally long go together."""
        lengths = [max(batch.real_rows)] * len(batch.x) if self._pads else batch.real_rows
        losses, first = [], 0
        for rows, alike in groupby(lengths):
            part = slice(first, first := first + len(list(alike)))
            own = [tensor[part] for tensor in at], _part(batch, part, rows)
            loss, changes = self._gradients(*own)
            losses.append(loss)
            for place, (tensor, change) in enumerate(zip(into, changes, strict=True)):
                is_buffer = place >= self.network.trainable_tensors
                tensor[part].add_(change, alpha=1 if is_buffer else factor)
        return torch.cat(losses)

    def together(self, at: Stack, batch: Batch) -> tuple[Tensor, Stack]:
        """Each client's loss, and its gradients followed by its buffers' changes."""
        count = self.network.trainable_tensors
        leaves = [tensor.detach().requires_grad_() for tensor in at[:count]]
        buffers = [tensor.clone(memory_format=torch.contiguous_format) for tensor in at[count:]]

        def loss(tensors: Stack, *rows: Tensor) -> Tensor:
            with Rules(batch.seeds, rows[0]):
                named = dict(zip(self._names, tensors, strict=True))
                return functional_call(self._loss, named, rows)

        # A `forward` may change its rows in place, and they may be needed again.
        losses = vmap(loss)([*leaves, *buffers], batch.x.clone(), batch.y, batch.weights)
        found = torch.autograd.grad(losses.sum(), leaves + self._unmapped, allow_unused=True)
        if any(each is None for each in found[:count]):
            raise NotImplementedError("a parameter has no gradient")
        if any(each is not None for each in found[count:]):
            raise NotImplementedError("a parameter is used from outside its layer")
        changes = [new.sub_(old) for new, old in zip(buffers, at[count:], strict=True)]
        return losses.detach(), [*found[:count], *changes]

    def _gradients(self, at: Stack, batch: Batch) -> tuple[Tensor, Stack]:
        if len(batch.x) > 1:
            # It may fail at a size of batch that no trial had. The real module has the last word.
            with suppress(Exception):
                return self.together(at, batch)
        points = torch.cat([tensor.reshape(len(tensor), -1) for tensor in at], 1)
        gradients, losses = plain.batch_gradients(self.network, points, batch)
        return losses, self.network.stack(gradients)


def _part(batch: Batch, clients: slice, rows: int) -> Batch:
    x, y, weights = (tensor[clients, :rows] for tensor in (batch.x, batch.y, batch.weights))
    return Batch(x, y, weights, batch.real_rows[clients], batch.seeds[clients])
