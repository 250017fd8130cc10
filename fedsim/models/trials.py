"""Trying a user's module at other parameters, as its first ones may hide what it does.

A head that starts at zero gives every row the same loss, and small logits look like probabilities.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from fedsim.data.task import Classification, Task
from fedsim.models import mixing, probing
from fedsim.models.effects import ModuleState
from fedsim.models.meaning import Scale, rewards_prediction
from fedsim.models.objective import Head, Objective

NEAR, FAR = (0.3, 1.0), (0.0, 1.0, -1.0, 10.0, -10.0, 100.0, -100.0)  # times a tensor's own size


class Trials:
    def __init__(self, module: nn.Module, inputs: probing.Inputs, task: Task) -> None:
        self._module, self._task = module, task
        self._x = probing.sample(module, inputs, mixing.ROWS)

    def scale(self, head: Head) -> Scale:
        if not isinstance(self._task, Classification):
            return Scale.LOGITS
        return Scale.of(self._outputs(), head.width)

    def predicts(self, objective: Objective, head: Head) -> bool:
        """Whether its own loss makes the outputs a prediction of the target."""
        with suppress(Exception), self._moved(0.0):
            loss = partial(objective.loss_at, self._module(self._x.clone()))
            return rewards_prediction(loss, self._task, head.width, objective.scale, len(self._x))
        return True

    def mixing(self, objective: Objective) -> mixing.Mixing:
        found = mixing.Mixing()
        for distance in NEAR:
            with suppress(Exception), self._moved(distance):
                found.look(self._module, objective, self._task, self._x)
        return found

    def _outputs(self) -> Iterator[Tensor]:
        for distance in FAR:
            outputs = torch.empty(0)
            with suppress(Exception), self._moved(distance):
                outputs = probing.first_tensor(self._module(self._x.clone()))
            yield outputs

    @contextmanager
    def _moved(self, distance: float) -> Iterator[None]:
        """As it is evaluated. Distances of opposite signs move it opposite ways."""
        module, generator = self._module.train(), torch.Generator().manual_seed(0)
        state, trained = ModuleState(module), [p for p in module.parameters() if p.requires_grad]
        before = [weights.detach().clone() for weights in trained]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            try:
                for weights in trained if distance else ():
                    size = distance * (float(weights.square().mean().sqrt()) or 0.1)
                    weights.add_(torch.randn(weights.shape, generator=generator), alpha=size)
                module.eval()
                yield
            finally:
                module.train()  # `eval` may have merged adapters into frozen weights
                for weights, values in zip(trained, before, strict=True):
                    weights.copy_(values)
                state.restore_tensors()
