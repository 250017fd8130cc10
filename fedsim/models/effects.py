"""What a module's `forward` changes in the module itself, and whether fedsim can carry that."""

import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.errors import InputError, listed


@dataclass(frozen=True)
class Effects:
    tensors: list[str]  # the parameters and buffers that it changes
    attributes: list[str]  # and the plain attributes
    draws: bool  # whether it uses Python's or NumPy's random numbers


class ModuleState:
    """A module's tensors and attributes at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors = {n: (t, t.detach().clone()) for n, t in self._named().items()}
        self._attributes = self._plain()
        self._generators = _generators()

    def changes(self) -> Effects:
        now, plain = self._named(), self._plain()
        tensors = [
            name
            for name in {**now, **self._tensors}
            if name not in now.keys() & self._tensors
            or not _equal(now[name], self._tensors[name][1])
        ]
        attributes = [name for name, value in plain.items() if value != self._attributes.get(name)]
        return Effects(tensors, attributes, _generators() != self._generators)

    def reshaped(self) -> list[str]:
        shapes = {name: tensor.shape for name, (_, tensor) in self._tensors.items()}
        return [name for name, tensor in self._named().items() if tensor.shape != shapes.get(name)]

    def restore_tensors(self) -> None:
        for name, (tensor, value) in self._tensors.items():
            place, _, key = name.rpartition(".")
            setattr(self._module.get_submodule(place), key, tensor)
            if not _equal(tensor, value):
                tensor.data = value.clone()

    def _named(self) -> dict[str, Tensor]:
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())

    def _plain(self) -> dict[str, Any]:
        return {
            f"{place}.{key}".lstrip("."): _mark(value)
            for place, layer in self._module.named_modules()
            for key, value in vars(layer).items()
            if key not in _TORCHS_OWN and not key.startswith("_flat_weight")
        }


_TORCHS_OWN = frozenset(vars(nn.Module()))


def refuse_lost_changes(
    state: ModuleState, effects: Effects, module: nn.Module, sent: Collection[str], name: str
) -> None:
    """`sent` are the tensors that travel to the server. A change to any other would be lost."""
    # With a momentum, a BatchNorm never reads its counter.
    idle = {
        f"{place}.num_batches_tracked".lstrip(".")
        for place, layer in module.named_modules()
        if getattr(layer, "track_running_stats", False) and layer.momentum is not None
    }
    stored = module.state_dict().keys()
    lost = [n for n in effects.tensors if n in stored and n not in sent and n not in idle]
    if lost := list(dict.fromkeys([*lost, *(n for n in state.reshaped() if n in stored)])):
        raise InputError(
            f"Training {name} changes {listed(lost)}, which fedsim can't average. Keep such state "
            "in a floating-point buffer that starts finite and keeps its shape, and give a "
            "BatchNorm a momentum."
        )
    parameters = dict(module.named_parameters())
    if effects.attributes and (both := [n for n in effects.tensors if n in parameters]):
        raise InputError(
            f"{name} sets {listed(both)} in its `forward`, and notes that in "
            f"{listed(effects.attributes)}, which no other client would see. Initialise the "
            "parameters in its constructor."
        )


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.is_sparse:
        return first.shape == second.shape
    return bool(torch.all((first == second) | ((first != first) & (second != second))))


def _mark(value: Any) -> Any:
    """Enough of a value to notice that it was replaced, or changed in place."""
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, list | tuple):
        return list(map(_mark, value))
    if isinstance(value, dict):
        return {key: _mark(item) for key, item in value.items()}
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def _generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), state[1].tobytes(), state[2]
