"""Keeping a module apart from what the user holds, and from what other clients' rows left in it."""

import copy
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.overrides import TorchFunctionMode

from fedsim.base import given
from fedsim.base.errors import InputError

# -- Keeping a module of unknown code from carrying anything from one client's rows to the next's.

BUILT_IN = "fedsim.models.zoo."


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


# -- A module for fedsim alone, so that training changes nothing that the user holds.

Parts = list[weakref.ref[Any]]
FIX = "Have it build new layers each time, and fill them with `load_state_dict`."


def watched(module: nn.Module) -> Parts:
    """The module itself comes first."""
    return [weakref.ref(each) for each in (*module.modules(), *tensors_of(module))]


def unshared(
    make: Callable[[], nn.Module], parts: Parts, name: str
) -> tuple[nn.Module, list[Tensor]]:
    """The module; and if it is a copy, the trainable parameters of the original.

    `parts` are those of a module that was made and dropped. Only if something else keeps one of
    them is a copy needed, which not every module survives.
    """
    if name != given.MODULE and any(part() is not None for part in parts):
        gc.collect()  # it may only refer to itself
    is_held, whole = any(part() is not None for part in parts), parts[0]()
    module = make() if whole is None else whole
    if is_held:
        return _copied(module, name), [each for each in module.parameters() if each.requires_grad]
    # A new tensor may still lie in the memory of the user's tensor or array.
    own = [each for each in tensors_of(module) if each.is_leaf]
    for tensor, values in zip(own, _values(own), strict=True):
        tensor.data = values
    return module, []


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers, and the tensors that its layers have as plain attributes."""
    plain = (value for layer in module.modules() for value in vars(layer).values())
    every = [*module.parameters(), *module.buffers(), *plain]
    found = {id(each): each for each in every if isinstance(each, Tensor)}
    return [each for each in found.values() if not nn.parameter.is_lazy(each)]


@contextmanager
def leaving_alone(originals: list[Tensor], name: str) -> Iterator[None]:
    """Refuses a copy whose code still reaches the original's parameters, as by a global name."""
    if not originals:
        yield
        return
    watch = _Watch(originals)
    try:
        with watch:
            yield
    finally:  # the probes take an error as a sign of something else
        if watch.is_touched:
            raise InputError(
                f"{name} gives layers that live on outside it, so fedsim trains a copy. But its "
                f"code still uses the original layers. Reach them through `self`. Or: {FIX}"
            )


class _Watch(TorchFunctionMode):
    def __init__(self, originals: list[Tensor]) -> None:
        super().__init__()
        self._originals, self.is_touched = set(map(id, originals)), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._originals.intersection(map(id, (*args, *(kwargs or {}).values()))):
            self.is_touched = True
            raise RuntimeError("This parameter is the user's.")
        return func(*args, **(kwargs or {}))


def _values(tensors: list[Tensor]) -> list[Tensor]:
    """Copied together, so that those which share their memory still do."""
    return copy.deepcopy([each.data for each in tensors])


def _copied(module: nn.Module, name: str) -> nn.Module:
    tensors, copies = tensors_of(module), dict[int, Any]()
    for tensor, values in zip(tensors, _values(tensors), strict=True):
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
            for hook in (tensor._backward_hooks or {}).values():
                values.register_hook(hook)
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                values.register_post_accumulate_grad_hook(hook)
        copies[id(tensor)] = values
    try:
        module = copy.deepcopy(module, copies)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"{name} gives layers that live on outside it, and that training would change. They "
            f"can't be copied ({error}). {FIX}"
        ) from None
    for layer in module.modules():
        for held in (vars(layer), *(v for v in vars(layer).values() if isinstance(v, dict))):
            functions = {key: v for key, v in held.items() if isinstance(v, FunctionType)}
            held.update({key: _rebound(function, copies) for key, function in functions.items()})
    return module


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """`deepcopy` leaves a hook or a lambda as it is, with the original layers behind its names."""

    def cell(old: CellType) -> CellType:
        with suppress(KeyError, ValueError):  # it holds something else, or nothing
            return CellType(copies[id(old.cell_contents)])
        return old

    scope = function.__globals__
    used = (name for name in function.__code__.co_names if name in scope)
    moved = {name: copies[id(scope[name])] for name in used if id(scope[name]) in copies}
    rebound = FunctionType(
        function.__code__,
        scope | moved if moved else scope,
        function.__name__,
        tuple(copies.get(id(value), value) for value in function.__defaults__ or ()),
        tuple(map(cell, function.__closure__ or ())),
    )
    rebound.__kwdefaults__, rebound.__dict__ = function.__kwdefaults__, function.__dict__
    return rebound
