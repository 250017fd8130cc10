"""A model as the core sees it: a function of one flat vector of parameters."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.base.settings import arguments, locate
from fedsim.data.schema import Schema
from fedsim.protocol.messages import Arrays

if TYPE_CHECKING:
    from fedsim.models.network import Network

LINEAR = "fedsim.models.zoo.Linear"
# A module's constructor is given those of these that it declares.
SUPPLIED = ("input_shape", "inputs", "outputs")


class Model(ABC):
    """The vector holds the trainable parameters, and then any floating-point buffers."""

    initial: np.ndarray
    trainable: int
    layout: dict[str, tuple[slice, tuple[int, ...]]]  # each tensor's place and shape
    constants: Arrays  # the rest of the state dict: frozen parameters and integer buffers
    aliases: dict[str, str]  # a tied tensor's other names there, each with its name in the layout

    @property
    def size(self) -> int:
        return len(self.initial)

    @property
    @abstractmethod
    def network(self) -> "Network":
        """The same model in torch."""

    @property
    @abstractmethod
    def vetted(self) -> bool:
        """Whether it is all fedsim's own code, which is known to keep rows apart."""

    @abstractmethod
    def outputs(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A row of outputs for each row of x."""

    def own_outputs(self, parameters: np.ndarray, x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """As `outputs`, for clients with a row of `parameters` each and `sizes` rows of x."""
        pieces = np.split(x, np.cumsum(sizes)[:-1])
        return np.concatenate(
            [self.outputs(*pair) for pair in zip(parameters, pieces, strict=True)]
        )

    def to_tensors(self, parameters: np.ndarray) -> Arrays:
        """Under their names in torch's state dict. Leading axes are kept."""
        leading = parameters.shape[:-1]
        return {
            name: parameters[..., place].reshape(*leading, *shape)
            for name, (place, shape) in self.layout.items()
        }

    def from_tensors(self, tensors: Arrays, leading: tuple[int, ...] = ()) -> np.ndarray:
        return np.concatenate([tensors[name].reshape(*leading, -1) for name in self.layout], -1)


@dataclass(frozen=True)
class ModelSettings:
    target: str
    arguments: dict[str, Any]

    @classmethod
    def check(cls, block: Mapping[str, Any]) -> "ModelSettings":
        target = block.get("_target_")
        # Looking the linear model up would import torch, which the NumPy methods never need.
        factory = (lambda: None) if target == LINEAR else locate(target, "model._target_")
        return cls(str(target), arguments("model", block, factory, supplied=SUPPLIED)[0])

    def build(self, schema: Schema, seed: int, device: str) -> Model:
        if self.target == LINEAR:
            return LinearModel(schema, device)
        from fedsim.models.network import Network

        return Network(self, schema, seed, device)


class LinearModel(Model):
    """Linear, logistic or softmax regression. One output makes the vector (slopes, intercept)."""

    def __init__(self, schema: Schema, device: str) -> None:
        self._schema, self._device = schema, device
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

        return Network(ModelSettings(LINEAR, {}), self._schema, 0, self._device)

    @property
    def vetted(self) -> bool:
        return "torch" not in sys.modules or self.network.vetted  # no torch, no hooks

    def outputs(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        weight, bias = self.to_tensors(parameters).values()
        # Not BLAS, whose threads would go on spinning while torch wants the cores.
        return np.einsum("ni,oi->no", x.reshape(len(x), self._schema.inputs), weight) + bias

    def own_outputs(self, parameters: np.ndarray, x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if self._schema.outputs > 1:
            return super().own_outputs(parameters, x, sizes)
        own = np.repeat(parameters, sizes, axis=0)
        flat = x.reshape(len(x), self._schema.inputs)
        return (np.einsum("ni,ni->n", flat, own[:, :-1]) + own[:, -1])[:, None]
