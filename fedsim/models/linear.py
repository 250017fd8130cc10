"""The linear model, which needs no torch until it is trained by SGD."""

import sys
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data.schema import Schema
from fedsim.models.model import Model

if TYPE_CHECKING:
    from fedsim.models.network import Network

LINEAR = "fedsim.models.zoo.Linear"


class LinearModel(Model):
    """Linear, logistic or softmax regression. One output makes the vector (slopes, intercept)."""

    def __init__(self, schema: Schema, device: str) -> None:
        if schema.target_shape and schema.outputs != schema.task.places:
            raise InputError(
                "model=linear can't give several classes for each of a row's labels. "
                "Use model=lstm, model=transformer, or a module of your own."
            )
        self.schema, self._device = replace(schema, vocabulary=None), device
        weights = schema.outputs * schema.inputs
        self.trainable = weights + schema.outputs
        self.initial = np.zeros(self.trainable, np.float32)
        self.layout = {
            "weight": (slice(0, weights), (schema.outputs, schema.inputs)),
            "bias": (slice(weights, self.trainable), (schema.outputs,)),
        }
        self.constants, self.aliases = {}, {}

    @cached_property
    def network(self) -> "Network":
        from fedsim.models.network import Network

        return Network(LINEAR, {}, self.schema, 0, self._device)

    @property
    def vetted(self) -> bool:
        return "torch" not in sys.modules or self.network.vetted  # no torch, no hooks

    def outputs(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        weight, bias = self.to_tensors(parameters).values()
        # Not BLAS, whose threads would go on spinning while torch wants the cores.
        return np.einsum("ni,oi->no", x.reshape(len(x), self.schema.inputs), weight) + bias

    def own_outputs(self, parameters: np.ndarray, x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if self.schema.outputs > 1:
            return super().own_outputs(parameters, x, sizes)
        own = np.repeat(parameters, sizes, axis=0)
        flat = x.reshape(len(x), self.schema.inputs)
        return (np.einsum("ni,ni->n", flat, own[:, :-1]) + own[:, -1])[:, None]
