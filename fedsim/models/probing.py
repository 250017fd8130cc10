"""Finding out, before round 1, what a module takes and what it does. It is left as it was."""

import random
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.errors import InputError, listed

ONLY_FLOAT32 = "fedsim keeps all parameters in float32. Take casts to other types out of `forward`."
FIX = "A constructor that declares `input_shape`, `inputs` or `outputs` is given them."


@dataclass(frozen=True)
class Inputs:
    shape: tuple[int, ...]
    dtype: torch.dtype  # int64 if it can't take floats
    fill: int  # a value that it accepts everywhere
    tables: tuple[int, ...] = ()  # the lengths of the embeddings that its inputs are looked up in
    whole: tuple[range, ...] = ()  # of a row of several tensors, the places of ids and masks

    @property
    def are_tokens(self) -> bool:
        return bool(self.tables) or self.dtype == torch.int64

    def constant(self, rows: int, value: int | None = None) -> Tensor:
        return torch.full(
            (rows, *self.shape), self.fill if value is None else value, dtype=self.dtype
        )


def first_tensor(output: Any) -> Any:
    """A module may give more for its own loss, after its predictions."""
    return output[0] if isinstance(output, tuple | list) and output else output


def refuse_unsupported(module: nn.Module, name: str) -> None:
    for place, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(
                f"{name}: {place or 'the module'} is TorchScript, whose layers can't be inspected. "
                "Give the module as it is before torch.jit.script or torch.jit.trace."
            )
    if module.train() is not module:
        raise InputError(f"{name}.train(mode) must end with `return self`, as torch's own does.")
    if complex_ones := [n for n, tensor in module.named_parameters() if tensor.is_complex()]:
        raise InputError(
            f"{name} has complex parameters, and fedsim sends only real numbers: "
            f"{listed(complex_ones)}. Store each as a real one, and use torch.view_as_complex."
        )


def find_inputs(module: nn.Module, name: str, shape: tuple[int, ...], fix: str = FIX) -> Inputs:
    """Zeros alone won't do, as they may be padding."""
    failures = []
    for dtype in (torch.float32, torch.int64):
        for fill in (0, 1):
            inputs = Inputs(shape, dtype, fill)
            try:
                _evaluate(module, inputs.constant(2))
            except InputError:
                raise
            except Exception as error:  # a module may raise anything at rows it doesn't like
                failures.append(error)
            else:
                return Inputs(shape, dtype, fill, _tables(module, inputs))
    takes_ids = any(isinstance(layer, nn.Embedding) for layer in module.modules())
    failure = str(failures[-1 if takes_ids else 0])
    fix = ONLY_FLOAT32 if re.search("Double|Half|BFloat16", failure) else fix
    raise InputError(f"{name} can't take rows of shape {shape}: {failure}\n{fix}")


def sample(module: nn.Module, inputs: Inputs, rows: int) -> Tensor:
    """As varied as the module accepts, from torch's generator."""
    device, shape = next(module.parameters()).device, (rows, *inputs.shape)
    x = torch.randn(shape, device=device)
    sizes = x.new_tensor([1.0, 4.0, 0.3]).repeat(rows)[:rows].view(-1, *[1] * len(inputs.shape))
    candidates = [x * (x.abs() > 0.3) * sizes, 0.1 + 0.9 * torch.rand_like(x)]
    for candidate, places in product(candidates, inputs.whole):
        # Any table has the ids 0 and 1. Most are 1, as 0 is often padding and gives no output.
        candidate[:, places] = (torch.rand(rows, len(places), device=device) < 0.7).float()
    if inputs.are_tokens:
        most = min(inputs.tables, default=2)
        candidates = [torch.randint(low, most, shape, device=device) for low in range(min(2, most))]
    for candidate in candidates:
        with suppress(Exception):
            if first_tensor(_evaluate(module, candidate.to(inputs.dtype))).isfinite().all():
                return candidate.to(inputs.dtype)
    return inputs.constant(rows).to(device)


def measure(module: nn.Module, inputs: Inputs) -> tuple[int, Any]:
    """How many numbers a row takes on its way through the module, and its output for two rows."""
    numbers = [inputs.constant(1).numel()]

    def count(layer: nn.Module, given: Any, output: Any) -> None:
        if isinstance(output := first_tensor(output), Tensor) and not list(layer.children()):
            numbers.append(output.numel() // 2)

    with watching(module, count):
        output = _evaluate(module, inputs.constant(2))
    return sum(numbers), output


@contextmanager
def watching(module: nn.Module, hook: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in module.modules():
            stack.enter_context(layer.register_forward_hook(hook))
        yield


def _tables(module: nn.Module, inputs: Inputs) -> tuple[int, ...]:
    """An embedding looks the inputs up if its indices rise by one when they do."""
    seen: dict[nn.Module, list[Tensor]] = {}

    def keep(layer: nn.Module, given: Any, output: Any) -> None:
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and given:
            seen.setdefault(layer, []).append(given[0])

    for value in (0, 1):
        with watching(module, keep), suppress(Exception):
            _evaluate(module, inputs.constant(2, value))
    return tuple(
        int(layer.num_embeddings)  # type: ignore[arg-type]
        for layer, (first, *_, last) in ((each, ids) for each, ids in seen.items() if ids[1:])
        if first.shape == last.shape and bool((last - first == 1).all())
    )


def _evaluate(module: nn.Module, x: Tensor) -> Any:
    with torch.no_grad():
        return module.eval()(x.clone())


# -- What a module's `forward` changes in the module itself, and whether fedsim can carry that.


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
