"""Modules that are called as Hugging Face's are: with several tensors, and giving a dict.

The core passes one tensor, with each row's parts end to end. Two hooks translate, so that the
module keeps its own class and names.
"""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.base.errors import listed
from fedsim.data.schema import Part
from fedsim.data.source import NO_LABEL

PREDICTIONS = ("logits", "out")  # the latter is that of torchvision's segmentation models


@dataclass(frozen=True)
class Unpack:
    parts: list[Part]

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        (x,) = args
        pieces = x.split([math.prod(shape) for _, shape, _ in self.parts], dim=1)
        tensors = {
            name: piece.reshape(len(x), *shape).to(getattr(torch, dtype)).contiguous()
            for (name, shape, dtype), piece in zip(self.parts, pieces, strict=True)
        }
        in_order = all(name.isdecimal() for name in tensors)
        return (tuple(tensors.values()), kwargs) if in_order else ((), tensors | kwargs)


class Pick:
    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        predictions = next(output[key] for key in PREDICTIONS if key in output)
        return (output["loss"], predictions) if "labels" in kwargs else predictions


def take_parts(module: nn.Module, parts: list[Part]) -> None:
    """A sole input, as in {"image": ..., "label": ...}, needn't have its argument's name."""
    (name, shape, dtype), *others = parts
    if not others:
        try:
            inspect.signature(module.forward).bind_partial(**{name: None})
        except TypeError:
            parts = [("0", shape, dtype)]
    module.register_forward_pre_hook(Unpack(parts), with_kwargs=True, prepend=True)


def whole_places(parts: list[Part]) -> tuple[range, ...]:
    ends = pairwise(accumulate((math.prod(shape) for _, shape, _ in parts), initial=0))
    kinds = (dtype for *_, dtype in parts)
    return tuple(range(*pair) for pair, kind in zip(ends, kinds, strict=True) if kind != "float32")


def how_called(parts: list[Part]) -> str:
    given = listed(f"{name} {tuple(shape)}" for name, shape, _ in parts)
    return (
        f"It is passed a row's tensors {given}: a dict's by name, and a tuple's in order, with the "
        "last as the target. Give the rows just those that its `forward` needs without `labels`."
    )


def gives_dict(outputs: Any) -> bool:
    return isinstance(outputs, Mapping) and any(key in outputs for key in PREDICTIONS)


def give_predictions(module: nn.Module) -> None:
    module.register_forward_hook(Pick(), with_kwargs=True)


def remove_hooks(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, Unpack | Pick)]:
            del hooks[key]


def loss_from_labels(module: nn.Module, x: Tensor, y: Tensor) -> float | None:
    """None unless the module works out a batch's loss when it is given `labels`."""
    try:
        with torch.no_grad():
            loss, _ = module.eval()(x.clone(), labels=y)
            return float(loss)
    except Exception:  # it takes none, or not these
        return None


def predicts_next(module: nn.Module, x: Tensor, y: Tensor) -> bool:
    """Whether its loss is for each place's next label, and so has no use for the first."""
    first = torch.full_like(y, NO_LABEL)
    first[:, 0] = 0
    return not (loss_from_labels(module, x, first) or 0) > 0
