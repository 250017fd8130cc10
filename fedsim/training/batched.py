"""Local training for many clients at once. The largest come first, so the active are a prefix."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fedsim.base.devices import chunk_size
from fedsim.data.rows import CHUNK
from fedsim.models.network import Stack
from fedsim.protocol.cohort import Cohort
from fedsim.training import optimisers
from fedsim.training.draws import Draw, draws, local_draws
from fedsim.training.feed import Feed
from fedsim.training.kernels import Kernel
from fedsim.training.plain import PlainLoop
from fedsim.training.settings import Recipe

FREE_PADDING = 32  # in a wider batch, at most half of a client's rows may be padding
FEWEST_CLIENTS = 4


class BatchedLoop:
    def __init__(self, kernel: Kernel, feed: Feed) -> None:
        self._kernel, self._network, self._feed = kernel, kernel.network, feed
        self._chunk = kernel.chunks * chunk_size(kernel.network.device, CHUNK)
        self._plain = PlainLoop(kernel.network, feed)

    def sgd(
        self, starts: Tensor, cohort: Cohort, recipe: Recipe, correction: Tensor | None
    ) -> tuple[Tensor, np.ndarray]:
        """Each client's change, and its mean loss on the way."""
        network = self._network
        changes, losses = network.empty(starts.shape), np.zeros(len(cohort))
        for part, group in self._groups(cohort, recipe.batch_size):
            if self._is_for_the_loop(group):
                theirs = None if correction is None else correction[part]
                changes[part], losses[part] = self._plain.sgd(starts[part], group, recipe, theirs)
                continue
            anchors = network.stack(starts[part])
            extra = [] if correction is None else network.stack(correction[part])
            ends, losses[part] = self._descend(anchors, group, recipe, extra)
            into = network.stack(changes[part])
            for end, anchor, change in zip(ends, anchors, into, strict=True):
                torch.sub(end, anchor, out=change)
        return changes, losses

    def summed_sgd(
        self, start: Tensor, cohort: Cohort, recipe: Recipe
    ) -> tuple[Tensor, np.ndarray]:
        """As `sgd`, but the changes are only summed, each times its client's rows."""
        network = self._network
        total, losses = torch.zeros_like(start), np.zeros(len(cohort))
        for part, group in self._groups(cohort, recipe.batch_size):
            starts, sizes = start.expand(len(group), -1), network.tensor(group.sizes)
            if self._is_for_the_loop(group):
                changes, losses[part] = self._plain.sgd(starts, group, recipe, None)
                total.addmv_(changes.T, sizes)
                continue
            anchors = network.stack(starts)
            ends, losses[part] = self._descend(anchors, group, recipe, [])
            into = network.views(total).values()
            for end, anchor, tensor in zip(ends, anchors, into, strict=True):
                tensor.view(-1).addmv_(end.sub_(anchor).view(len(group), -1).T, sizes)
        return total, losses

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
        self, anchors: Stack, group: Cohort, recipe: Recipe, correction: Stack
    ) -> tuple[Stack, np.ndarray]:
        # Each tensor in a block of its own, as baddbmm is three times slower on views.
        own = [self._network.empty(anchor.shape).copy_(anchor) for anchor in anchors]
        trained = own[: self._network.trainable_tensors]
        optimiser = None if recipe.is_plain_sgd else optimisers.for_many(recipe, trained)
        steps, state = [], [*own, *(optimiser.state() if optimiser else [])]
        for number, draw in enumerate(local_draws(group, recipe)):
            count = len(draw.rows)
            now = own if count == len(group) else [tensor[:count] for tensor in own]
            active, buffers = now[: len(trained)], now[len(trained) :]
            at = now if number else anchors  # shared weights multiply faster
            # What is added to the loss's gradient, each with its factor.
            drift = (w - a[:count] for w, a in zip(active, anchors, strict=False))
            more = [(recipe.mu, list(drift))] if recipe.mu else []
            more += [(1.0, [each[:count] for each in correction])] if correction else []
            # Plain SGD steps as it forms the gradient, which saves storing that.
            into, factor = (active, -recipe.lr) if optimiser is None else (_zeros(active), 1.0)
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
            part = slice(first, min(int(alike), first + max(1, self._chunk // int(numbers))))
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
