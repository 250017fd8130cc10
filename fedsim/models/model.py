"""A model as the core sees it: a function of one flat vector of parameters."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays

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
    def network(self) -> Any:
        """The same model in torch, as a Network."""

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
