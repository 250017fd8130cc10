"""What a module's outputs mean: logits, probabilities, or something that only its loss knows."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum

import torch
from torch import Tensor

from fedsim.data.task import Classification, Task

Loss = Callable[[Tensor, Tensor], float]  # of outputs as `Objective.flat` lays them out, and y


class Scale(Enum):
    """Of the outputs for classes. The logs of several classes' probabilities are logits too."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITY = "log-probability"  # of the second of two classes

    @classmethod
    def of(cls, trials: Iterable[Tensor], width: int) -> "Scale":
        """From the outputs at far-flung parameters, where logits keep to no range."""
        possible = {cls.PROBABILITIES} | ({cls.LOG_PROBABILITY} if width == 1 else set())
        for outputs in trials:
            if ((outputs < 0) | (outputs > 1 + 1e-5)).any():
                possible.discard(cls.PROBABILITIES)
            if (outputs > 0).any():
                possible.discard(cls.LOG_PROBABILITY)
            if not possible:
                break
        return possible.pop() if len(possible) == 1 else cls.LOGITS

    def to_logits(self, outputs: Tensor, width: int) -> Tensor:
        if self is Scale.LOGITS:
            return outputs
        if self is Scale.LOG_PROBABILITY:
            return outputs - _log(-outputs.expm1())
        return _log(outputs) - _log(1 - outputs) if width == 1 else _log(outputs)


def rewards_prediction(loss: Loss, task: Task, width: int, scale: Scale, rows: int) -> bool:
    """False if a module's own loss wants other outputs than those that the task's scores do."""
    with suppress(Exception):  # then these outputs show nothing about it
        if not isinstance(task, Classification):
            # A log-rate or a log-odds does better away from the target.
            y = 0.3 + 0.4 * torch.rand(rows, *task.shape)
            at, *beside = (loss(y.reshape(rows, -1) + step, y) for step in (0, -0.2, 0.2))
            return not any(_is_below(each, at) for each in beside)
        count = len(task.classes)
        y = torch.randint(count, (rows, *task.shape))
        y.view(rows, -1)[:2] = torch.tensor([[0], [1]])
        if width > 1:
            right, wrong = (loss(_favouring(c, width), y) for c in (y, (y + 1) % count))
            return _is_below(right, wrong) or not torch.tensor([right, wrong]).isfinite().all()
        if scale is Scale.LOGITS:
            # A squared error of labels 0 and 1 wants 0 for the first class, and no less.
            first, flat = torch.zeros_like(y), torch.zeros(rows, task.places)
            if _is_below(loss(flat, first), loss(flat - 1, first)):
                return False
        low, high = (-1.2, -0.3) if scale is Scale.LOG_PROBABILITY else (0.3, 0.7)
        right, wrong = (loss(low + (high - low) * c.reshape(rows, -1), y) for c in (y, 1 - y))
        return not _is_below(wrong, right)
    return True


def _favouring(classes: Tensor, width: int) -> Tensor:
    """Probabilities, which pass for logits too."""
    chosen = torch.nn.functional.one_hot(classes, width).reshape(len(classes), -1)
    return 0.2 / width + 0.8 * chosen


def _is_below(first: float, second: float) -> bool:
    return first < second - 1e-5 * abs(second)


def _log(values: Tensor) -> Tensor:
    return values.clamp(min=torch.finfo(values.dtype).tiny).log()
