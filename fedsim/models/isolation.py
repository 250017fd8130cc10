"""Keeping a module of unknown code from carrying anything from one unit's rows to the next's."""

import copy
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from fedsim.base.errors import InputError

OWN_FACTORIES = ("fedsim.models.zoo.", "fedsim.models.deep.")


def is_own_code(target: str) -> bool:
    """Whether fedsim built the module, and nothing else runs with it.

    Torch's layers alone prove nothing: they take hooks, and Softmax(dim=0) mixes rows.
    """
    hooks = (
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    )
    return target.startswith(OWN_FACTORIES) and not any(hooks)


class Snapshot:
    """All that a module's layers hold, apart from the parameters that train."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        # These stay the same objects, as a hook may refer to them.
        kept = [*self._layers, *(p for p in module.parameters() if p.requires_grad)]
        self._kept = {id(each): each for each in kept}
        try:
            self._contents = self._copy([vars(layer) for layer in self._layers])
        except (TypeError, RuntimeError, copy.Error) as error:
            raise InputError(
                "With privacy.noise_source=entropy, your module is put back as it was before each "
                f"unit, but one of its attributes can't be copied: {error}. Remove that attribute."
            ) from None

    def restore(self) -> None:
        for layer, contents in zip(self._layers, self._copy(self._contents), strict=True):
            vars(layer).clear()
            vars(layer).update(contents)

    def _copy(self, contents: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return copy.deepcopy(contents, dict(self._kept))
