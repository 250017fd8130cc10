"""Local training for many clients at once. The largest come first, so the active are a prefix."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.devices import chunk_size
from fedsim.data.rows import CHUNK
from fedsim.models.network import Network, Stack
from fedsim.protocol.state import COHORT_NUMBERS, Cohort
from fedsim.training import optimisers
from fedsim.training.layers import (
    BATCHED_LAYERS,
    BatchedDropout,
    BatchedSequential,
    Context,
    Step,
    times,
)
from fedsim.training.plain import Batch, Feed, PlainLoop
from fedsim.training.settings import Draw, Hyperparameters, draws, local_draws

# -- One gradient computation for many clients: by the module's own `forward`.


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


# -- The loop over steps.

FREE_PADDING = 32  # in a wider batch, at most half of a client's rows may be padding
FEWEST_CLIENTS = 4


class BatchedLoop:
    def __init__(self, kernel: Kernel, feed: Feed, quiet: bool = False) -> None:
        self._kernel, self._network, self._feed = kernel, kernel.network, feed
        self._chunk = kernel.chunks * chunk_size(kernel.network.device, CHUNK)
        self._plain = PlainLoop(kernel.network, feed, quiet)
        self._most_clients = chunk_size(self._network.device, COHORT_NUMBERS) // self._network.size

    def sgd(
        self,
        starts: Tensor,
        cohort: Cohort,
        hyperparameters: Hyperparameters,
        correction: Tensor | None,
    ) -> tuple[Tensor, np.ndarray]:
        """Each client's change, and its mean loss on the way."""
        network = self._network
        changes, losses = network.empty(starts.shape), np.zeros(len(cohort))
        for part, group in self._groups(cohort, hyperparameters.batch_size):
            if self._is_for_the_loop(group):
                theirs = None if correction is None else correction[part]
                changes[part], losses[part] = self._plain.sgd(
                    starts[part], group, hyperparameters, theirs
                )
                continue
            anchors = network.stack(starts[part])
            extra = [] if correction is None else network.stack(correction[part])
            ends, losses[part] = self._descend(anchors, group, hyperparameters, extra, [])
            into = network.stack(changes[part])
            for end, anchor, change in zip(ends, anchors, into, strict=True):
                torch.sub(end, anchor, out=change)
        return changes, losses

    def add_sgd(
        self, start: Tensor, cohort: Cohort, hyperparameters: Hyperparameters, total: Tensor
    ) -> np.ndarray:
        """As `sgd`, but each change is only added to the total, times its client's rows."""
        network, losses, ends = self._network, np.zeros(len(cohort)), Stack()
        for part, group in self._groups(cohort, hyperparameters.batch_size):
            if self._is_for_the_loop(group):
                losses[part] = self._plain.add_sgd(start, group, hyperparameters, total)
                continue
            anchors = network.stack(start.expand(len(group), -1))
            sizes = network.tensor(group.sizes)
            ends, losses[part] = self._descend(anchors, group, hyperparameters, [], ends)
            into = network.views(total).values()
            for end, anchor, tensor in zip(ends, anchors, into, strict=True):
                changes = end.sub_(anchor).view(len(group), -1)
                if len(group) == 1:  # at which addmv is slow
                    tensor.view(-1).add_(changes[0], alpha=int(group.sizes[0]))
                else:
                    tensor.view(-1).addmv_(changes.T, sizes)
        return losses

    def gradients(
        self, points: Tensor, cohort: Cohort, batch_size: int | None, step: int
    ) -> tuple[Tensor, Tensor]:
        network = self._network
        gradients, losses = network.empty(points.shape).zero_(), points.new_zeros(len(cohort))
        for part, group in self._groups(cohort, batch_size):
            if self._is_for_the_loop(group):
                found = self._plain.gradients(points[part], group, batch_size, step)
                gradients[part], losses[part] = found
                continue
            draw = next(draws(group, batch_size, step, shuffle=True))
            stack, into = network.stack(points[part]), network.stack(gradients[part])
            with self._skipping(draw, [gradients[part], losses[part]]):
                losses[part] = self._add(stack, draw, into, 1.0)
        return gradients, losses

    def _is_for_the_loop(self, group: Cohort) -> bool:
        """So few gain nothing, and a huge batch, which comes alone, is sliced as the loop does."""
        return not self._kernel.keeps_rows_apart and len(group) < FEWEST_CLIENTS

    def _skipped(self, counts: np.ndarray) -> np.ndarray:
        return (counts == 1) & self._kernel.skips_lone_rows

    @contextmanager
    def _skipping(self, draw: Draw, state: Stack) -> Iterator[None]:
        """Undoes the step of each client whose batch the plain loop would skip."""
        lone = np.flatnonzero(self._skipped(draw.counts)).tolist()
        before = [tensor[lone] for tensor in state] if lone else []
        yield
        for tensor, rows in zip(state, before, strict=False):
            tensor[lone] = rows

    def _descend(
        self,
        anchors: Stack,
        group: Cohort,
        hyperparameters: Hyperparameters,
        correction: Stack,
        spare: Stack,
    ) -> tuple[Stack, np.ndarray]:
        """`spare` is an earlier result, whose memory it may use: fresh pages are slow."""
        # Each tensor in a block of its own, as baddbmm is three times slower on views.
        if not spare or len(spare[0]) != len(group):
            spare = [self._network.empty(anchor.shape) for anchor in anchors]
        own = [room.copy_(anchor) for room, anchor in zip(spare, anchors, strict=True)]
        trained = own[: self._network.trainable_tensors]
        optimiser = (
            None if hyperparameters.is_plain_sgd else optimisers.for_many(hyperparameters, trained)
        )
        steps, state = [], [*own, *(optimiser.state() if optimiser else [])]
        for number, draw in enumerate(local_draws(group, hyperparameters)):
            count = len(draw.rows)
            now = own if count == len(group) else [tensor[:count] for tensor in own]
            active, buffers = now[: len(trained)], now[len(trained) :]
            at = now if number else anchors  # shared weights multiply faster
            # What is added to the loss's gradient, each with its factor.
            drift = (w - a[:count] for w, a in zip(active, anchors, strict=False))
            more = [(hyperparameters.mu, list(drift))] if hyperparameters.mu else []
            more += [(1.0, [each[:count] for each in correction])] if correction else []
            # Plain SGD steps as it forms the gradient, which saves storing that.
            into, factor = (
                (active, -hyperparameters.lr) if optimiser is None else (_zeros(active), 1.0)
            )
            with self._skipping(draw, state):
                steps.append((self._add(at, draw, into + buffers, factor), draw.counts))
                for weight, stack in more:
                    for tensor, extra in zip(into, stack, strict=False):
                        tensor.add_(extra, alpha=factor * weight)
                if optimiser is not None:
                    optimiser.step(active, into)
        losses, seen = np.zeros(len(group)), np.zeros(len(group))
        for loss, counts in steps:  # only now, as reading a GPU's number makes the loop wait
            losses[: len(counts)] += np.where(self._skipped(counts), 0, loss.cpu().numpy()) * counts
            seen[: len(counts)] += counts
        return own, losses / seen

    def _groups(self, cohort: Cohort, batch_size: int | None) -> Iterator[tuple[slice, Cohort]]:
        """Runs of clients whose batches fit in a chunk together."""
        widths = np.minimum(cohort.sizes, batch_size or cohort.sizes)
        first = 0
        while first < len(cohort):
            numbers = widths[first] * self._network.numbers_per_row + cohort.sizes[first]
            half_as_wide = np.searchsorted(-widths, -(widths[first] // 2))
            alike = half_as_wide if widths[first] > FREE_PADDING else len(widths)
            most = min(self._chunk // int(numbers), self._most_clients)
            part = slice(first, min(int(alike), first + max(1, most)))
            yield part, cohort[part]
            first = part.stop

    def _add(self, at: Stack, draw: Draw, into: Stack, factor: float) -> Tensor:
        """The kernel's `add_gradients` for mean losses. A huge batch is taken in slices."""
        penalty, slopes = self._penalties(at)
        width = max(64, 4 * self._chunk // self._network.numbers_per_row)
        if draw.rows.shape[1] <= width:
            loss = self._kernel.add_gradients(at, self._feed.batch(draw), into, factor)
        else:
            at, loss = [tensor.clone() for tensor in at], at[0].new_zeros(len(draw.rows))
            for first in range(0, draw.rows.shape[1], width):
                batch = self._feed.batch(draw.part(first, width))
                loss += self._kernel.add_gradients(at, batch, into, factor)
        for tensor, slope in zip(into, slopes, strict=False):
            tensor.add_(slope, alpha=factor)
        return loss + penalty if slopes else loss

    def _penalties(self, at: Stack) -> tuple[Tensor | float, Stack]:
        """For each client, the module's `penalty`, if it has one, and its gradient."""
        network = self._network
        if not network.has_penalty:
            return 0.0, []
        weights = [each.detach().requires_grad_() for each in at[: network.trainable_tensors]]
        values = network.penalty(torch.cat([each.reshape(len(each), -1) for each in weights], 1))
        return values.detach(), list(torch.autograd.grad(values.sum(), weights))


def _zeros(stack: Stack) -> Stack:
    return [torch.zeros_like(each) for each in stack]


# -- Backpropagation by hand through a plain stack of linear layers, BatchNorm and activations.
#
# With few rows, autograd and the modules' calls cost more than the arithmetic.

aten = torch.ops.aten
# Each function, and how it passes a gradient back, given its output.
ACTIVATIONS: dict[type, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    nn.ReLU: (torch.relu, lambda gradient, out: aten.threshold_backward.default(gradient, out, 0)),
    nn.Tanh: (torch.tanh, aten.tanh_backward.default),
    nn.Sigmoid: (torch.sigmoid, aten.sigmoid_backward.default),
}


class DenseKernel(Kernel):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        layers = list(_layers(network.module))
        if type(layers[0]) is nn.Flatten:
            layers.pop(0)
        self._layers, self._kinds = layers, [type(layer) for layer in layers]
        # Then the stack is each layer's weight and bias in turn, and last the running statistics.
        own = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        norms = [layer for layer in layers if type(layer) is nn.BatchNorm1d]
        whole = len(own) == len(set(own)) == 2 * (self._kinds.count(nn.Linear) + len(norms))
        if (
            not whole
            or len(network.layout) != len(own) + 2 * len(norms)
            or network.objective.own_loss
            or network.schema.task.shape
            or self._kinds[0] not in (nn.Linear, nn.BatchNorm1d)
            or {*self._kinds} - {nn.Linear, nn.BatchNorm1d, *ACTIVATIONS}
        ):
            raise NotImplementedError("not a plain stack")
        self.keeps_rows_apart = not norms

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        values, place = [batch.x.flatten(2)], 0
        norms: list[_Normalised] = []
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if kind is nn.Linear:
                values.append(times(values[-1], at[place].mT).add_(at[place + 1].unsqueeze(1)))
                place += 2
            elif kind is nn.BatchNorm1d:
                first = self.network.trainable_tensors + 2 * len(norms)
                norms.append(norm := _Normalised(layer, values[-1], batch.weights))
                norm.track(at[first : first + 2], into[first : first + 2])
                values.append(at[place + 1][:, None].addcmul(norm.x, at[place][:, None]))
                place += 2
            else:
                values.append(ACTIVATIONS[kind][0](values[-1]))
        losses, gradient = self._losses_and_slopes(values[-1], batch.y)
        gradient *= batch.weights.unsqueeze(2)
        for kind in reversed(self._kinds):
            out = values.pop()
            if kind is nn.Linear:
                place -= 2
                # This comes first, as `into` may be `at`.
                before = times(gradient, at[place]) if place else gradient
                add_product(into[place], gradient, values[-1], factor)
                into[place + 1].add_(gradient.sum(1), alpha=factor)
                gradient = before
            elif kind is nn.BatchNorm1d:
                place -= 2
                gradient, *slopes = norms.pop().backward(gradient, at[place])
                for tensor, slope in zip(into[place : place + 2], slopes, strict=True):
                    tensor.add_(slope, alpha=factor)
            else:
                gradient = ACTIVATIONS[kind][1](gradient, out)
        return torch.linalg.vecdot(losses, batch.weights)

    def _losses_and_slopes(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """As `Objective.losses`, with their gradients in the outputs."""
        if outputs.shape[2] > 1:
            # Classes go along the middle axis, where a softmax over a few is several times faster.
            logs, labels = outputs.mT.contiguous().log_softmax(1), y.unsqueeze(1)
            losses = logs.gather(1, labels).neg_().squeeze(1)
            slopes = logs.exp_().scatter_add_(1, labels, logs.new_full(labels.shape, -1))
            return losses, slopes.mT
        losses = self.network.objective.losses(outputs.flatten(0, 1), y.flatten()).view_as(y)
        means = outputs if self.network.schema.classes is None else outputs.sigmoid()
        return losses, means - y.unsqueeze(2)


class _Normalised:
    """A BatchNorm's input, standardised by the mean and variance of each client's real rows."""

    def __init__(self, layer: Any, x: Tensor, weights: Tensor) -> None:
        real = (weights > 0).unsqueeze(2).to(x.dtype)
        self._momentum, self._rows = layer.momentum, real.sum(1, keepdim=True)
        self._shares = real / self._rows
        self._mean = self._shares.mT @ x
        x = (x - self._mean).mul_(real)
        self._variance = self._shares.mT @ x.square()
        self._scale = (self._variance + layer.eps).rsqrt_()
        self.x = x.mul_(self._scale)

    def track(self, at: Stack, into: Stack) -> None:
        """Adds the changes of the running mean and variance."""
        unbiased = self._variance * (self._rows / (self._rows - 1))
        for new, old, tensor in zip((self._mean, unbiased), at, into, strict=True):
            tensor.add_(new[:, 0] - old, alpha=self._momentum)

    def backward(self, gradient: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, the weight and the bias."""
        of_weight, of_bias = (gradient * self.x).sum(1), gradient.sum(1)
        common = of_bias[:, None].addcmul(self.x, of_weight[:, None])
        of_input = gradient.addcmul(common, self._shares, value=-1)
        return of_input.mul_(self._scale * weight[:, None]), of_weight, of_bias


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _layers(child)
    elif type(module) is not nn.Identity:
        yield module
