"""The `model` config group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedsim.base.settings import arguments, locate
from fedsim.data.schema import Schema
from fedsim.models.linear import LINEAR, LinearModel
from fedsim.models.model import SUPPLIED, SUPPLIED_IF_NEEDED, Model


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
