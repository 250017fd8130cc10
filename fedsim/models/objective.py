"""A module's loss and metrics: its own where it defines them, and otherwise the task's."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from itertools import product
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Classification, Task
from fedsim.data.source import NO_LABEL
from fedsim.models.probing import first_tensor

# -- What a module's outputs mean: logits, probabilities, or something that only its loss knows.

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
        is_shown = False  # outputs that are all zero, or that failed, are in every range
        for outputs in trials:
            is_shown |= bool((outputs.abs() > 0).any())
            if ((outputs < 0) | (outputs > 1 + 1e-5)).any():
                possible.discard(cls.PROBABILITIES)
            if (outputs > 0).any():
                possible.discard(cls.LOG_PROBABILITY)
            if not possible:
                break
        return possible.pop() if is_shown and len(possible) == 1 else cls.LOGITS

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


# -- The loss and the metrics.


@dataclass(frozen=True)
class Head:
    """How a module's outputs line up with the target."""

    width: int  # outputs for each of the target's places
    classes_first: bool = False  # (rows, classes, places), as torch's own loss takes them

    @classmethod
    def of(cls, shape: tuple[int, ...], task: Task) -> "Head | None":
        """From one row's outputs. None if they are no prediction of the target."""
        flat = len(shape) == 1 and not shape[0] % task.places
        readings = [
            cls(1) if shape == task.shape else None,
            cls(shape[-1]) if shape and shape[:-1] == task.shape else None,
            cls(shape[0], classes_first=True) if shape[1:] == task.shape != () else None,
            cls(shape[0] // task.places) if flat else None,
        ]
        return next((head for head in readings if head and task.takes(head.width)), None)


class Objective:
    # Until trials show others. Some modules end in a softmax only as they are evaluated.
    scale = training_scale = Scale.LOGITS

    def __init__(
        self, module: nn.Module, name: str, task: Task, head: Head | None, outputs: Any
    ) -> None:
        """`outputs` are the module's for two or more rows, on which its own functions are tried."""
        self._task, self._head, self._name = task, head, name
        self.label_type = torch.int64 if isinstance(task, Classification) else torch.float32
        self._types: dict[str, torch.dtype] = {}  # of the y that each own function takes
        self._columns: set[str] = set()  # those that take a single target as (rows, 1)
        self._module, rows = module, len(first_tensor(outputs))
        y = torch.zeros(rows, *task.shape, dtype=self.label_type)
        loss, metrics = (self._tried(hook, outputs, y) for hook in ("loss", "metrics"))
        self.own_loss, self.own_metrics = "loss" in self._types, "metrics" in self._types
        self.by_batch = isinstance(loss, Tensor) and loss.dim() == 0  # as in most plain loops
        if self.own_loss and not (self.by_batch or _is_by_row(loss, rows)):
            raise InputError(
                f"{name}.loss(outputs, y) must give a tensor with a value for each row."
            )
        if self.own_metrics:
            _check_metrics(metrics, rows, name)
        if self._types and isinstance(task, Classification):
            self._refuse_renumbered(task, outputs, y)

    def flat(self, outputs: Any, training: bool = False) -> Tensor:
        """Values or logits, with a row for each row, and each place's outputs side by side."""
        outputs, head = first_tensor(outputs), self._head
        if head is not None:
            outputs = outputs.movedim(1, -1) if head.classes_first else outputs
            scale = self.training_scale if training else self.scale
            outputs = scale.to_logits(outputs, head.width)
        return outputs.reshape(len(outputs), -1)

    def loss_at(self, outputs: Any, flat: Tensor, y: Tensor) -> float:
        """Its own mean loss, if the module's `outputs` had the values `flat`."""
        first = first_tensor(outputs)
        if self._head is not None and self._head.classes_first:
            given = flat.reshape(first.movedim(1, -1).shape).movedim(-1, 1).contiguous()
        else:
            given = flat.reshape(first.shape)
        changed = given if first is outputs else (given, *outputs[1:])
        return float(self._own("loss", changed, y).mean())

    def losses(self, outputs: Any, y: Tensor, training: bool = True) -> Tensor:
        """For each row: by default half the squared error, or the cross-entropy."""
        if self.by_batch:
            rows = (slice(row, row + 1) for row in range(len(y)))
            return torch.stack([self._own("loss", part(outputs, row), y[row]) for row in rows])
        if self.own_loss:
            return _row_means(self._own("loss", outputs, y))
        outputs, task = self.flat(outputs, training), self._task
        if not isinstance(task, Classification):
            return _row_means((outputs.reshape(y.shape) - y).square() / 2)
        if not task.shape:
            return _cross_entropy(outputs, y)
        labelled = (y != NO_LABEL).flatten(1)
        each = _cross_entropy(outputs.reshape(y.numel(), -1), y.clamp(min=0).flatten())
        return (each.view_as(labelled) * labelled).sum(1) / labelled.sum(1).clamp(min=1)

    def total(self, outputs: Any, y: Tensor, weights: Tensor) -> Tensor:
        """A batch's loss, from each row's weight in the mean."""
        if self.by_batch:
            return self._own("loss", outputs, y) * (weights[0] * len(y))
        return self.losses(outputs, y).to(weights.dtype) @ weights

    def own_scores(self, outputs: Any, y: Tensor) -> dict[str, Tensor]:
        """A value for each row."""
        scores = {"loss": self.losses(outputs, y)} if self.own_loss else {}
        return scores | self._metrics(outputs, y)

    def batch_scores(self, outputs: Any, y: Tensor) -> dict[str, Tensor]:
        """As `own_scores`, but a loss that gives one value for the batch is left so."""
        scores = {"loss": _row_means(self._own("loss", outputs, y))} if self.own_loss else {}
        return scores | self._metrics(outputs, y)

    def _metrics(self, outputs: Any, y: Tensor) -> dict[str, Tensor]:
        metrics = self._own("metrics", outputs, y) if self.own_metrics else {}
        return {name: _row_means(values.double()) for name, values in metrics.items()}

    def _own(self, hook: str, outputs: Any, y: Tensor) -> Any:
        y = y[:, None] if hook in self._columns else y
        return getattr(self._module, hook)(outputs, y.to(self._types[hook]))

    def _refuse_renumbered(self, task: Classification, outputs: Any, y: Tensor) -> None:
        """Its own functions get each class's position, where a plain loop gives them the label."""
        # Those of the held-out rows count too, though they have no share of the training rows.
        seen = {
            p: name for p, name in enumerate(task.classes) if name.removeprefix("-").isdecimal()
        }
        are_numbers = all(place in seen for place, share in enumerate(task.shares) if share)
        if not are_numbers or all(int(name) == place for place, name in seen.items()):
            return
        try:
            with torch.no_grad():
                for hook, label in product(self._types, (min, max)):
                    self._own(hook, outputs, torch.full_like(y, label(map(int, seen.values()))))
        except Exception:  # then they can only have been written for the positions
            return
        raise InputError(
            f"The labels are {listed(seen.values(), 10)}, but {self._name}."
            f"{next(iter(self._types))} would get them as {listed(map(str, seen), 10)}. Number the "
            "classes from 0 with no gap, or list the positive ones of a table in data.positive. "
            "To pass the labels as they are, set data.task=regression data.scale=none."
        )

    def _tried(self, hook: str, outputs: Any, y: Tensor) -> Any:
        function = getattr(self._module, hook, None)
        if not callable(function):
            return None
        failures, found = [], []
        # The readers flatten a target of shape (rows, 1), which the function may be written for.
        forms = [y, y[:, None]] if y.dim() == 1 else [y]
        # Binary cross-entropy wants its labels as floats.
        for form, dtype in product(forms, dict.fromkeys([y.dtype, torch.float32])):
            try:
                with torch.no_grad(), _counting_mismatches(len(y)) as mismatches:
                    result = function(outputs, form.to(dtype))
            except Exception as error:
                failures.append(error)
                continue
            found.append((len(mismatches), form, dtype, result))
            if not mismatches:
                break
        if found:
            _, form, self._types[hook], result = min(found, key=itemgetter(0))
            if form is not y:
                self._columns.add(hook)
            return result
        problem = f"{self._name}.{hook}(outputs, y) fails for y of shape {tuple(y.shape)}"
        if not isinstance(function, nn.Module) and _takes_two(function):
            raise InputError(f"{problem}: {failures[0]}")
        console.warn(f"{problem}, and is not used: {failures[0]}")  # it is meant for something else
        return None


@contextmanager
def _counting_mismatches(rows: int) -> Iterator[list[Any]]:
    """Signs that each output met every target: results of rows × rows, and torch's warnings.

    A loss over pairs of rows has as many with either shape of the target, and keeps the flat one.
    """

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result.shape.count(rows) > 1:
                signs.append(func)
            return result

    signs: list[Any] = []
    with warnings.catch_warnings(record=True, action="always") as caught, Watch():
        yield signs
    signs += [each for each in caught if "target size" in str(each.message)]


def _cross_entropy(outputs: Tensor, y: Tensor) -> Tensor:
    if outputs.shape[1] > 1:
        return functional.cross_entropy(outputs, y, reduction="none")
    return functional.binary_cross_entropy_with_logits(
        outputs[:, 0], y.to(outputs.dtype), reduction="none"
    )


def _row_means(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1) if values.dim() > 1 else values


def part(outputs: Any, rows: slice) -> Any:
    if isinstance(outputs, tuple | list):
        return tuple(part(each, rows) for each in outputs)
    return outputs[rows] if isinstance(outputs, Tensor) and outputs.dim() else outputs


def _is_by_row(values: Any, rows: int) -> bool:
    return isinstance(values, Tensor) and values.shape[:1] == (rows,)


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def _check_metrics(metrics: Any, rows: int, name: str) -> None:
    if not (isinstance(metrics, dict) and all(_is_by_row(v, rows) for v in metrics.values())):
        raise InputError(
            f"{name}.metrics(outputs, y) must give a dict of tensors, each with a value for each "
            "row. fedsim takes their means."
        )
    for key in metrics:
        if not str(key).isidentifier() or key in ("rows", "auc") or key.startswith("constant_"):
            raise InputError(f"{name}.metrics can't have the name {key!r}. Choose another word.")
