"""A model as the core sees it: a function of one flat vector of parameters."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema

# A module's constructor is given those of these that it declares,
SUPPLIED = ("input_shape", "inputs", "outputs")
# and those of these that would otherwise have no value.
SUPPLIED_IF_NEEDED = ("target_shape", "classes", "vocabulary")


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


class Model(ABC):
    """The vector holds the trainable parameters, and then any floating-point buffers."""

    schema: Schema  # as it needs the rows encoded, which may differ from the one it was built for
    initial: np.ndarray
    trainable: int
    layout: dict[str, tuple[slice, tuple[int, ...]]]  # each tensor's place and shape
    constants: Arrays  # the rest of the state dict: frozen parameters, masks and integer buffers
    aliases: dict[str, str]  # a tied tensor's other names there, each with its name in the layout
    # The checksums of the frozen parameters that its constructor gives, whatever the seed.
    pretrained: Mapping[str, int] = {}
    summed_metrics: Mapping[str, Any] = {}  # of torchmetrics
    predicts = True  # false if its outputs mean something only to its own loss
    has_own_scores = False
    batched_scores: frozenset[str] = frozenset()  # those of them that a row doesn't have by itself

    @property
    def size(self) -> int:
        return len(self.initial)

    @property
    def metric(self) -> str:
        """The main one."""
        return self.schema.task.metric if self.predicts else "loss"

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

    def evaluate(
        self, parameters: np.ndarray, x: np.ndarray, y: np.ndarray, batch_size: int | None = None
    ) -> tuple[np.ndarray, Arrays]:
        """The outputs, and any scores of the model's own, with a value for each row.

        A score that depends on the size of its batch is taken on batches of `batch_size`.
        """
        return self.outputs(parameters, x), {}

    def own_outputs(self, parameters: np.ndarray, x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """As `outputs`, for clients with a row of `parameters` each and `sizes` rows of x."""
        pieces = [x[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
        return np.concatenate(
            [self.outputs(*pair) for pair in zip(parameters, pieces, strict=True)]
        )

    def mask(self, *layers: str | type) -> np.ndarray:
        """True for the numbers of the vector that belong to any of these layers.

        Args:
            layers: Names of layers or tensors as in the state dict, which may hold a `*`, or
                classes of torch modules.

        Example:
            head, norms = model.mask("fc"), model.mask(torch.nn.BatchNorm2d)
        """
        chosen = np.zeros(self.size, bool)
        for layer in layers:
            if isinstance(layer, str):
                patterns = [layer, f"{layer}.*"]
            else:
                modules = self.network.module.named_modules()
                patterns = [f"{n}.*".lstrip(".") for n, m in modules if isinstance(m, layer)]
            names = {**{name: name for name in self.layout}, **self.aliases}
            found = [names[n] for n in names if any(fnmatchcase(n, each) for each in patterns)]
            if not found:
                raise InputError(
                    f"The model has no layer {getattr(layer, '__name__', layer)} that trains. "
                    f"Its tensors are {listed(list(self.layout), 40)}."
                )
            for name in found:
                chosen[self.layout[name][0]] = True
        return chosen

    def to_tensors(self, parameters: np.ndarray) -> Arrays:
        """Under their names in torch's state dict. Leading axes are kept."""
        leading = parameters.shape[:-1]
        return {
            name: parameters[..., place].reshape((*leading, *shape))
            for name, (place, shape) in self.layout.items()
        }

    def from_tensors(self, tensors: Arrays, leading: tuple[int, ...] = ()) -> np.ndarray:
        return np.concatenate([tensors[name].reshape(*leading, -1) for name in self.layout], -1)

    def left_out(self) -> dict[str, int]:
        """The checksums of the constants that needn't be saved, as the constructor gives them."""
        return {n: c for n, c in self.pretrained.items() if checksum(self.constants[n]) == c}

    def adopt(self, tensors: Arrays, origin: object, left_out: Mapping[str, int]) -> None:
        """Start from a saved state dict, frozen parameters included."""
        wanted = self.to_tensors(self.initial) | self.constants
        own = {name: wanted[name] for name in left_out if name in wanted}
        if changed := [name for name in own if checksum(own[name]) != left_out[name]]:
            raise InputError(
                f"{origin} was trained on other frozen weights than the module now has: "
                f"{listed(changed, 3)}. They aren't stored with a run, so load the same ones again."
            )
        tensors = tensors | own
        if unlike := [
            n for n, a in wanted.items() if n not in tensors or tensors[n].shape != a.shape
        ]:
            raise InputError(
                f"{origin} holds another model: it lacks {listed(unlike)}, or has other shapes for "
                "them. Use the model and the settings that its config.yaml has."
            )
        self.initial = self.from_tensors(tensors).astype(np.float32)
        self.constants = {name: tensors[name] for name in self.constants}
