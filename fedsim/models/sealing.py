"""Replacing a module's own code by a record of the torch operations that it runs.

The record can't branch, count its calls or keep anything, so what trial rows show of it holds for
all rows.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx, nn


def _assigned(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


class _Value(fx.Proxy):
    """Torch's own records `x += y` as `x = x + y`, which leaves other names for x unchanged."""

    def _assign(self, name: str, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", _assigned, (name, self, other), {})

    __iadd__, __isub__ = partialmethod(_assign, "iadd"), partialmethod(_assign, "isub")
    __imul__, __itruediv__ = partialmethod(_assign, "imul"), partialmethod(_assign, "itruediv")


class _OneLayer(fx.Tracer):
    """It records a layer's own `forward`, and only calls the layers inside it."""

    proxy_buffer_attributes = True  # or what it makes of a buffer would be kept as a constant

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def create_arg(self, a: Any) -> Any:
        """A device is recorded as that of the rows, since the recording is made on the CPU."""
        if isinstance(a, torch.device):
            rows = next(iter(self.graph.nodes))
            return self.graph.call_function(getattr, (rows, "device"))
        return super().create_arg(a)


def seal(module: nn.Module) -> None:
    """In place. It raises whatever stops a recording, such as a test of a value or a shape."""
    for layer in module.modules():
        kind = type(layer)
        is_torchs = all(each.__module__.startswith("torch.nn.") for each in kind.__mro__[:-1])
        if is_torchs:
            continue
        if kind.__call__ is not nn.Module.__call__:
            raise NotImplementedError("it has a `__call__` of its own")
        if kind.forward not in (nn.Module.forward, nn.Sequential.forward):
            layer.__class__ = _sealed_class(layer)


def unseal(module: nn.Module) -> None:
    for layer in module.modules():
        layer.__class__ = vars(type(layer)).get("_unsealed", type(layer))


def _sealed_class(layer: nn.Module) -> type[nn.Module]:
    if len(inspect.signature(layer.forward).parameters) != 1:
        raise NotImplementedError("a `forward` takes several arguments")
    records = {mode: _record(layer.train(mode)) for mode in (False, True)}

    def forward(self: nn.Module, x: Tensor) -> Any:
        return records[self.training](self, x)

    kind = type(layer)
    return type(kind.__name__, (kind,), {"forward": forward, "_unsealed": kind})


def _record(layer: nn.Module) -> Callable[[nn.Module, Tensor], Any]:
    graph = _OneLayer().trace(layer)
    for node in graph.nodes:
        home = getattr(node.target, "__module__", None) or "torch"
        is_own = home.partition(".")[0] not in ("torch", "_operator", "builtins", "math")
        if node.op == "call_function" and is_own and node.target is not _assigned:
            raise NotImplementedError("it calls a function that hides from the recording")
    return type(fx.GraphModule(layer, graph)).forward
