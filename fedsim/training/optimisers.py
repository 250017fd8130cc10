"""Local optimisers for many clients at once, with the formulas of torch.optim."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsim.models.network import Stack
from fedsim.training.settings import Hyperparameters

BETA2, EPSILON = 0.999, 1e-8  # Adam's


class LocalOptimiser(ABC):
    """Its state has a row for each client. Those that still have batches are a prefix."""

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self.hyperparameters = hyperparameters

    def step(self, parameters: Stack, gradients: Stack) -> None:
        """Changes both in place."""
        how = self.hyperparameters
        if how.clip is not None:
            _clip(gradients, how.clip)
        for place, (weights, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if how.optimizer == "adamw":
                weights.mul_(1 - how.lr * how.weight_decay)
            elif how.weight_decay:
                gradient.add_(weights, alpha=how.weight_decay)
            weights.add_(self.direction(place, gradient), alpha=-how.lr)

    @abstractmethod
    def direction(self, place: int, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def state(self) -> Stack: ...


class Momentum(LocalOptimiser):
    """m ← momentum · m + g."""

    def __init__(self, hyperparameters: Hyperparameters, parameters: Stack) -> None:
        super().__init__(hyperparameters)
        self._m = (
            [torch.zeros_like(each) for each in parameters] if hyperparameters.momentum else []
        )

    def direction(self, place: int, gradient: Tensor) -> Tensor:
        if not self._m:
            return gradient
        return self._m[place][: len(gradient)].mul_(self.hyperparameters.momentum).add_(gradient)

    def state(self) -> Stack:
        return self._m


class Adam(LocalOptimiser):
    """m̂ / (√v̂ + ε), with each client's bias corrected for its own number of steps."""

    def __init__(self, hyperparameters: Hyperparameters, parameters: Stack) -> None:
        super().__init__(hyperparameters)
        self._m, self._v = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        self._steps = parameters[0].new_zeros(len(parameters[0]), dtype=torch.float64)

    def step(self, parameters: Stack, gradients: Stack) -> None:
        self._steps[: len(parameters[0])] += 1
        super().step(parameters, gradients)

    def direction(self, place: int, gradient: Tensor) -> Tensor:
        count, beta1 = len(gradient), self.hyperparameters.momentum
        steps = self._steps[:count].view(-1, *[1] * (gradient.dim() - 1))
        m = self._m[place][:count].lerp_(gradient, 1 - beta1)
        v = self._v[place][:count].mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        root = v.sqrt().div_((1 - BETA2**steps).sqrt().to(v)).add_(EPSILON)
        return (m / root).div_((1 - beta1**steps).to(m))

    def state(self) -> Stack:
        return [*self._m, *self._v, self._steps]


def _clip(gradients: Stack, most: float) -> None:
    """Each client's, as clip_grad_norm_ would."""
    norms = torch.stack([vector_norm(each.reshape(len(each), -1), dim=1) for each in gradients])
    factors = (most / (vector_norm(norms, dim=0) + 1e-6)).clamp(max=1)
    for each in gradients:
        each.mul_(factors.view(-1, *[1] * (each.dim() - 1)))


def for_many(hyperparameters: Hyperparameters, parameters: Stack) -> LocalOptimiser:
    return (Momentum if hyperparameters.optimizer == "sgd" else Adam)(hyperparameters, parameters)


def for_one(hyperparameters: Hyperparameters, parameters: list[Tensor]) -> torch.optim.Optimizer:
    lr, decay = hyperparameters.lr, hyperparameters.weight_decay
    if hyperparameters.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr, hyperparameters.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if hyperparameters.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, lr, (hyperparameters.momentum, BETA2), EPSILON, decay)


# -- Arithmetic on a row of parameters for each client, on all cores.
# Only `scale_rows` works in place.


class Remembered(np.ndarray):
    """Clients' state, read-only. Its next value is computed where it will be kept, uncopied."""

    rows: np.ndarray | None = None
    room: np.ndarray | None = None


def remembered(rows: np.ndarray, room: np.ndarray) -> np.ndarray:
    view = rows.view(Remembered)
    view.rows, view.room, view.flags.writeable = rows, room, False
    return view


def lerp(start: np.ndarray, end: np.ndarray, weight: float) -> np.ndarray:
    """(1 − weight) · start + weight · end."""
    return _apply(torch.lerp, start, end, weight=weight)


def add(start: np.ndarray, step: np.ndarray, times: float) -> np.ndarray:
    """start + times · step."""
    return _apply(torch.add, start, step, alpha=times)


def sub(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """first − second."""
    result = np.empty(first.shape, first.dtype)
    torch.sub(_tensor(first), _tensor(second), out=torch.from_numpy(result))
    return result


def sum_of_rows(rows: np.ndarray) -> np.ndarray:
    result, tensor = np.empty(rows.shape[1], rows.dtype), _tensor(rows)
    torch.mv(tensor.T, tensor.new_ones(len(rows)), out=torch.from_numpy(result))
    return result


def row_norms(rows: np.ndarray, block: int) -> np.ndarray:
    """Summed in blocks, as one long float32 sum would fall short. Their squares may overflow."""
    whole, tensor = rows.shape[1] // block * block, _tensor(rows)
    blocks = vector_norm(tensor[:, :whole].unflatten(1, (whole // block, block)), dim=2)
    return vector_norm(torch.cat([blocks, tensor[:, whole:]], 1).double(), dim=1).numpy()


def scale_rows(rows: np.ndarray, factors: np.ndarray) -> None:
    """Each row by its own factor, in place."""
    torch.from_numpy(rows).mul_(torch.from_numpy(factors.astype(rows.dtype))[:, None])


def _apply(operation: Any, first: np.ndarray, second: np.ndarray, **options: float) -> np.ndarray:
    room = None
    if isinstance(first, Remembered):
        room, first.room = first.room, None
    result = np.empty(first.shape, first.dtype) if room is None else room
    operation(_tensor(first), _tensor(second), out=torch.from_numpy(result), **options)
    return result


def _tensor(rows: np.ndarray) -> Tensor:
    if isinstance(rows, Remembered) and rows.rows is not None:
        return torch.from_numpy(rows.rows)  # torch would warn of a read-only array, or need a copy
    return torch.from_numpy(np.require(rows, requirements="W"))
