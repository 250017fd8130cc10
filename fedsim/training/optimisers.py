"""Local optimisers for many clients at once, with the formulas of torch.optim."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedsim.models.network import Stack
from fedsim.training.settings import Recipe

BETA2, EPSILON = 0.999, 1e-8  # Adam's


class LocalOptimiser(ABC):
    """Its state has a row for each client. Those that still have batches are a prefix."""

    def __init__(self, recipe: Recipe, parameters: Stack) -> None:
        self.recipe = recipe

    def step(self, parameters: Stack, gradients: Stack) -> None:
        """Changes both in place."""
        for place, (weights, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if self.recipe.weight_decay:
                gradient.add_(weights, alpha=self.recipe.weight_decay)
            weights.add_(self.direction(place, gradient), alpha=-self.recipe.lr)

    @abstractmethod
    def direction(self, place: int, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def state(self) -> Stack: ...


class Momentum(LocalOptimiser):
    """m ← momentum · m + g."""

    def __init__(self, recipe: Recipe, parameters: Stack) -> None:
        super().__init__(recipe, parameters)
        self._m = [torch.zeros_like(each) for each in parameters] if recipe.momentum else []

    def direction(self, place: int, gradient: Tensor) -> Tensor:
        if not self._m:
            return gradient
        return self._m[place][: len(gradient)].mul_(self.recipe.momentum).add_(gradient)

    def state(self) -> Stack:
        return self._m


class Adam(LocalOptimiser):
    """m̂ / (√v̂ + ε), with each client's bias corrected for its own number of steps."""

    def __init__(self, recipe: Recipe, parameters: Stack) -> None:
        super().__init__(recipe, parameters)
        self._m, self._v = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        self._steps = parameters[0].new_zeros(len(parameters[0]), dtype=torch.float64)

    def step(self, parameters: Stack, gradients: Stack) -> None:
        self._steps[: len(parameters[0])] += 1
        super().step(parameters, gradients)

    def direction(self, place: int, gradient: Tensor) -> Tensor:
        count, beta1 = len(gradient), self.recipe.momentum
        steps = self._steps[:count].view(-1, *[1] * (gradient.dim() - 1))
        m = self._m[place][:count].lerp_(gradient, 1 - beta1)
        v = self._v[place][:count].mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        root = v.sqrt().div_((1 - BETA2**steps).sqrt().to(v)).add_(EPSILON)
        return (m / root).div_((1 - beta1**steps).to(m))

    def state(self) -> Stack:
        return [*self._m, *self._v, self._steps]


def for_many(recipe: Recipe, parameters: Stack) -> LocalOptimiser:
    return (Adam if recipe.optimizer == "adam" else Momentum)(recipe, parameters)


def for_one(recipe: Recipe, parameters: list[Tensor]) -> torch.optim.Optimizer:
    lr, decay = recipe.lr, recipe.weight_decay
    if recipe.optimizer == "adam":
        return torch.optim.Adam(parameters, lr, (recipe.momentum, BETA2), EPSILON, decay)
    return torch.optim.SGD(parameters, lr, recipe.momentum, weight_decay=decay)
