"""Finding out, before round 1, what a module takes and what it does. It is left as it was."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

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
    if complex_ones := [n for n, tensor in module.named_parameters() if tensor.is_complex()]:
        raise InputError(
            f"{name} has complex parameters, and fedsim sends only real numbers: "
            f"{listed(complex_ones)}. Store each as a real one, and use torch.view_as_complex."
        )


def find_inputs(module: nn.Module, name: str, shape: tuple[int, ...]) -> Inputs:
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
    fix = ONLY_FLOAT32 if re.search("Double|Half|BFloat16", failure) else FIX
    raise InputError(f"{name} can't take rows of shape {shape}: {failure}\n{fix}")


def sample(module: nn.Module, inputs: Inputs, rows: int) -> Tensor:
    """As varied as the module accepts, from torch's generator."""
    device, shape = next(module.parameters()).device, (rows, *inputs.shape)
    x = torch.randn(shape, device=device)
    sizes = x.new_tensor([1.0, 4.0, 0.3]).repeat(rows)[:rows].view(-1, *[1] * len(inputs.shape))
    candidates = [x * (x.abs() > 0.3) * sizes, 0.1 + 0.9 * torch.rand_like(x)]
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
