"""Trying a user's module at other parameters, as its first ones may hide what it does.

A head that starts at zero gives every row the same loss, and small logits look like probabilities.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.schema import Classification, Task
from fedsim.data.source import NO_LABEL
from fedsim.models import probing
from fedsim.models.objective import Head, Objective, Scale, part, rewards_prediction
from fedsim.models.probing import ModuleState, first_tensor

# -- Whether a module's own loss and metrics give a batch what they give its rows one by one.

KINDS = torch.tensor([0, 1, 0, 2, 1, 0, 3, 0])  # of the rows' labels: uneven, and with repeats
TRIAL_ROWS = len(KINDS)
MOST_CLASSES = 1024  # that are tried

Scores = dict[str, Tensor]  # empty where the functions fail


@dataclass
class Mixing:
    batched: set[str] = field(default_factory=set)  # the scores that only a whole batch has
    sized: set[str] = field(default_factory=set)  # and that are no weighted mean of the rows' own
    in_loss: bool = False  # whether a row's loss alone is not its part in the batch's

    def look(self, module: nn.Module, objective: Objective, task: Task, x: Tensor) -> None:
        """Adds what ROWS rows show, at the module's present parameters."""
        targets = list(_targets(task))

        def scores(outputs: Any, rows: Any) -> list[Scores]:
            return [_attempt(objective, outputs, y[rows]) for y in targets]

        def afresh(rows: Any) -> list[Scores]:
            """A loss may use what `forward` has put aside."""
            try:
                return scores(module(x[rows].clone()), rows)
            except Exception:
                return [{}] * len(targets)

        doubled, earlier = afresh(torch.arange(TRIAL_ROWS).repeat(2)), module(x.clone())
        outputs = module(x.clone())
        whole = scores(outputs, slice(None))
        sliced = _in_pieces(lambda rows: scores(part(outputs, rows), rows), 1)
        is_random = not torch.equal(*(first_tensor(o).nan_to_num() for o in (earlier, outputs)))
        alone = sliced if is_random else _in_pieces(afresh, 1)
        if not any(map(all, alone)):  # as where `squeeze` takes a lone row's axis too
            alone = _in_pieces(afresh, 2)

        for y, batch, twice, slices, pieces in zip(
            targets, whole, doubled, sliced, alone, strict=True
        ):
            for name, values in batch.items():
                if not values.isfinite().all():
                    continue
                mixes = not _adds_up(name, values, pieces)
                # A mean over all labels weighs rows by their padding, which a row may do without.
                self.in_loss |= mixes and name == "loss" and not (y == NO_LABEL).any()
                if mixes or (values.dim() == 0 and not _are_alike(name, slices, pieces)):
                    self.batched.add(name)
                    if not _is_weighted_mean(name, values.mean(), pieces, twice):
                        self.sized.add(name)


def _targets(task: Task) -> Iterator[Tensor]:
    shape = (TRIAL_ROWS, *task.shape)
    if not isinstance(task, Classification):
        yield from (torch.randn(shape), torch.rand(shape), torch.rand(shape).round())
        return
    count, kinds = len(task.classes), KINDS.view(-1, *[1] * len(task.shape)).expand(shape)
    for first in range(0, min(count, MOST_CLASSES), 3):  # any one class may have a weight
        y = (first + kinds) % count
        if task.shape:
            y = y.where(torch.rand(shape) < 0.5, torch.randint(count, shape))
        yield y
    if task.shape:
        padded = y.clone()
        padded.view(TRIAL_ROWS, -1)[::2, 1:] = NO_LABEL
        yield padded


def _attempt(objective: Objective, outputs: Any, y: Tensor) -> Scores:
    try:
        return objective.batch_scores(outputs, y)
    except Exception:  # they may raise anything at rows that they don't like
        return {}


def _in_pieces(scores: Callable[[slice], list[Scores]], rows: int) -> list[tuple[Scores, ...]]:
    """For each target, the scores of each so many rows."""
    pieces = [scores(slice(first, first + rows)) for first in range(0, TRIAL_ROWS, rows)]
    return list(zip(*pieces, strict=True))


def _adds_up(name: str, values: Tensor, pieces: tuple[Scores, ...]) -> bool:
    if not all(pieces):
        return False
    found = torch.cat([piece[name].reshape(-1) for piece in pieces])
    if values.dim():
        return found.shape == values.shape and _close(found, values)
    return _close(found.mean(), values) or _close(found.sum(), values)


def _are_alike(name: str, first: tuple[Scores, ...], second: tuple[Scores, ...]) -> bool:
    if len(first) != len(second) or not all(first):
        return False
    return _close(*(torch.stack([piece[name] for piece in each]) for each in (first, second)))


def _is_weighted_mean(name: str, value: Tensor, pieces: tuple[Scores, ...], twice: Scores) -> bool:
    """Then it estimates the same thing at any size of batch, and best on the largest."""
    if not (all(pieces) and twice and _close(twice[name].mean(), value)):
        return False
    own = torch.stack([piece[name].mean() for piece in pieces])
    own = own[own.isfinite()]  # a row with no weight has 0 / 0
    return len(own) > 0 and _close(value.clamp(own.min(), own.max()), value)


def _close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 2e-4 * second.abs().max() + 1e-6)


# -- The trials.

NEAR, FAR = (0.3, 1.0), (0.0, 1.0, -1.0, 10.0, -10.0, 100.0, -100.0)  # times a tensor's own size


class Trials:
    def __init__(self, module: nn.Module, inputs: probing.Inputs, task: Task) -> None:
        self._module, self._task = module, task
        self._x = probing.sample(module, inputs, TRIAL_ROWS)

    def scale(self, head: Head, training: bool = False) -> Scale:
        if not isinstance(self._task, Classification):
            return Scale.LOGITS
        return Scale.of(self._outputs(training), head.width)

    def predicts(self, objective: Objective, head: Head) -> bool:
        """Whether its own loss makes the outputs a prediction of the target."""
        with suppress(Exception), self._moved(0.0):
            loss = partial(objective.loss_at, self._module(self._x.clone()))
            return rewards_prediction(loss, self._task, head.width, objective.scale, len(self._x))
        return True

    def mixing(self, objective: Objective) -> Mixing:
        found = Mixing()
        for distance in NEAR:
            with suppress(Exception), self._moved(distance):
                found.look(self._module, objective, self._task, self._x)
        return found

    def _outputs(self, training: bool) -> Iterator[Tensor]:
        for distance in FAR:
            outputs = torch.empty(0)
            with suppress(Exception), self._moved(distance, training):
                outputs = probing.first_tensor(self._module(self._x.clone()))
            yield outputs

    @contextmanager
    def _moved(self, distance: float, training: bool = False) -> Iterator[None]:
        """By default as it is evaluated. Distances of opposite signs move it opposite ways."""
        module, generator = self._module.train(), torch.Generator().manual_seed(0)
        state, trained = ModuleState(module), [p for p in module.parameters() if p.requires_grad]
        before = [weights.detach().clone() for weights in trained]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            try:
                for weights in trained if distance else ():
                    size = distance * (float(weights.square().mean().sqrt()) or 0.1)
                    weights.add_(torch.randn(weights.shape, generator=generator), alpha=size)
                module.train(training)
                yield
            finally:
                module.train()  # `eval` may have merged adapters into frozen weights
                for weights, values in zip(trained, before, strict=True):
                    weights.copy_(values)
                state.restore_tensors()
