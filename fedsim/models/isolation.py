"""Keeping a module of unknown code from carrying anything from one client's rows to the next's."""

import copy
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from fedsim.base.errors import InputError

BUILT_IN = ("fedsim.models.zoo.", "fedsim.models.deep.", "fedsim.models.sequence.")


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def is_built_in(target: str) -> bool:
    """Whether fedsim built the module, and nothing else runs with it.

    Torch's layers alone prove nothing: they take hooks, and Softmax(dim=0) mixes rows.
    """
    return target.startswith(BUILT_IN) and not has_global_hooks()


class Snapshot:
    """All that a module's layers hold, apart from the parameters that train.

    A `strict` one also copies frozen parameters, and refuses an attribute that it can't copy.
    """

    def __init__(self, module: nn.Module, strict: bool) -> None:
        self._layers, self.strict = list(module.modules()), strict
        # These stay the same objects, as a hook may refer to them.
        kept = [*self._layers, *(p for p in module.parameters() if p.requires_grad or not strict)]
        self._kept = {id(each): each for each in kept}
        self._contents = self._copy([vars(layer) for layer in self._layers])

    def restore(self) -> None:
        for layer, contents in zip(self._layers, self._copy(self._contents), strict=True):
            vars(layer).clear()
            vars(layer).update(contents)

    def _copy(self, layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        copied = dict(self._kept)
        return [{k: self._copy_one(k, v, copied) for k, v in each.items()} for each in layers]

    def _copy_one(self, key: str, value: Any, copied: dict[int, Any]) -> Any:
        if isinstance(value, ModuleType):
            return value
        try:
            return copy.deepcopy(value, copied)
        except (TypeError, RuntimeError, copy.Error) as error:
            if not self.strict:
                return value
            raise InputError(
                "With privacy.noise_source=entropy, your module is put back as it was before each "
                f"unit, but its attribute {key} can't be copied: {error}. Remove that attribute."
            ) from None
