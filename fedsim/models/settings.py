"""The `model` config group, the linear model that needs no torch, and starting from `init=`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import arguments, locate
from fedsim.data.schema import Schema
from fedsim.models.model import SUPPLIED, SUPPLIED_IF_NEEDED, Model

if TYPE_CHECKING:
    from fedsim.models.network import Network


# -- The linear model, which needs no torch until it is trained by SGD.

LINEAR = "fedsim.models.zoo.Linear"


class LinearModel(Model):
    """Linear, logistic or softmax regression. One output makes the vector (slopes, intercept)."""

    def __init__(self, schema: Schema, device: str) -> None:
        if schema.parts:
            raise InputError("model=linear can't take rows of several tensors. Give a module.")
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


# -- Building the model that the config names.


@dataclass(frozen=True)
class ModelSettings:
    target: str
    arguments: dict[str, Any]

    @classmethod
    def check(cls, block: Mapping[str, Any]) -> "ModelSettings":
        target = block.get("_target_")
        # Looking the linear model up would import torch, which the NumPy methods never need.
        factory = (lambda: None) if target == LINEAR else locate(target, "model._target_")
        supplied = [*SUPPLIED, *(name for name in SUPPLIED_IF_NEEDED if name not in block)]
        return cls(str(target), arguments("model", block, factory, supplied=supplied)[0])

    def build(self, schema: Schema, seed: int, device: str) -> Model:
        if self.target == LINEAR:
            return LinearModel(schema, device)
        from fedsim.models.network import Network

        return Network(self.target, self.arguments, schema, seed, device)


# -- `init=RUN`: starting from an earlier run's model, which needs its rows encoded as they were.


@dataclass(frozen=True)
class Start:
    folder: Path
    tensors: Arrays
    schema: Schema
    left_out: dict[str, int]

    @classmethod
    def read(cls, folder: Path) -> "Start":
        if not (folder / "summary.json").is_file():
            raise InputError(
                f"init={folder} is not a finished run. Name a run folder that has a summary.json."
            )
        tensors, notes = files.read_arrays(folder / "model.safetensors")
        return cls(folder, tensors, Schema(**notes["schema"]), notes.get("left_out", {}))

    @property
    def checksum(self) -> int:
        return files.checksum(self.left_out, self.tensors)

    def encoding_for(self, new: Schema) -> Schema:
        """The earlier run's schema, with what a constant would predict for the new rows."""
        old = self.schema
        if difference := _difference(old, new):
            raise InputError(
                f"init={self.folder} was trained on other data: {difference}. "
                "Give it data of the same form, or leave init out."
            )
        shares = dict(zip(new.classes or [], new.class_shares or [], strict=True))
        return replace(
            old,
            target=new.target,
            class_shares=[shares.get(name, 0.0) for name in old.classes] if old.classes else None,
            target_mean=new.target_mean,
            target_variance=new.target_variance,
            output_means=new.output_means,
            carried=new.carried,
            balanced=new.balanced,
        )


def _difference(old: Schema, new: Schema) -> str | None:
    def kinds(schema: Schema) -> dict[str, bool]:
        return {name: levels is None for name, levels in schema.columns.items()}

    if kinds(old) != kinds(new) or (not old.columns and old.shape != new.shape):
        return f"its inputs were {listed(old.columns, 20) or tuple(old.shape)}"
    if [*map(list, old.parts or ())] != [*map(list, new.parts or ())]:
        return f"its rows had the parts {listed(name for name, *_ in old.parts or ()) or 'none'}"
    if (old.design or new.design) and not (new.design and set(new.terms) <= set(old.terms)):
        return f"its terms were {listed(old.terms, 20)}"
    if old.target_shape != new.target_shape or (old.classes is None) != (new.classes is None):
        return f"its task was the {old.task.describe()}"
    if old.vocabulary and (new.vocabulary or 0) > old.vocabulary:
        return f"it knows only {old.vocabulary:,} token ids"
    known = old.columns | {new.target: old.classes}
    for name, levels in (new.columns | {new.target: new.classes}).items():
        if unknown := [level for level in levels or [] if level not in (known[name] or [])]:
            return f"it never saw these values of {name}: {listed(unknown)}"
    return None
