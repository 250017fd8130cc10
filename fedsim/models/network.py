"""Any torch module as a Model."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fedsim.base import randomness
from fedsim.base.devices import pick_device, seeded
from fedsim.base.errors import InputError
from fedsim.base.settings import locate
from fedsim.data.rows import CHUNK
from fedsim.data.schema import Schema
from fedsim.models.allocator import keep_freed_memory
from fedsim.models.isolation import Snapshot, is_own_code
from fedsim.models.model import SUPPLIED, Model

Stack = list[Tensor]  # the model's tensors in order, each with a leading axis of clients


class Network(Model):
    def __init__(
        self, target: str, arguments: dict[str, Any], schema: Schema, seed: int, device: str
    ) -> None:
        keep_freed_memory()
        self.schema, self._target = schema, target
        self.device = pick_device(device)
        self.kernels: dict[str, Any] = {}  # what trials have chosen for it, shared by all nodes
        with seeded(int(randomness.generator(seed, "model").integers(2**63)), torch.device("cpu")):
            self.module = _construct(target, arguments, schema)
            self.numbers_per_row, self._width = _trial_run(self.module, target, schema)

        tensors: dict[str, Tensor] = {
            name: tensor for name, tensor in self.module.named_parameters() if tensor.requires_grad
        }
        if not tensors:
            raise InputError(f"{target} has no trainable parameters.")
        self.trainable = sum(tensor.numel() for tensor in tensors.values())
        self.trainable_tensors = len(tensors)
        stored = self.module.state_dict()
        for name, buffer in self.module.named_buffers():
            if buffer.is_floating_point() and name in stored:
                tensors[name] = buffer
        self.layout, end = {}, 0
        for name, tensor in tensors.items():
            self.layout[name] = slice(end, end + tensor.numel()), tuple(tensor.shape)
            end += tensor.numel()
        self.initial = torch.cat([t.detach().reshape(-1) for t in tensors.values()]).numpy()
        shared = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        again = {n: t.data_ptr() for n, t in stored.items() if n not in tensors}
        self.aliases = {name: shared[place] for name, place in again.items() if place in shared}
        self.constants = {
            n: t.numpy().copy() for n, t in stored.items() if t.data_ptr() not in shared
        }
        self.module.to(self.device)

    @property
    def network(self) -> "Network":
        return self

    @property
    def vetted(self) -> bool:
        return is_own_code(self._target)

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.module)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def empty(self, shape: Sequence[int]) -> Tensor:
        """By NumPy where it can be: glibc seldom reuses torch's large, aligned blocks."""
        if self.device.type == "cpu":
            return torch.from_numpy(np.empty(tuple(shape), np.float32))
        return torch.empty(shape, device=self.device)

    def views(self, parameters: Tensor) -> dict[str, Tensor]:
        return {name: parameters[place].view(shape) for name, (place, shape) in self.layout.items()}

    def stack(self, rows: Tensor) -> Stack:
        """Views of a row of parameters for each client."""
        return [rows[:, place].view(len(rows), *shape) for place, shape in self.layout.values()]

    def call(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        """The module with those tensors in place of its own."""
        # Left to tie them itself, torch doesn't put back those of a layer that is listed twice.
        tied = {alias: tensors[name] for alias, name in self._tied_between_layers.items()}
        return functional_call(self.module, tensors | tied, x, tie_weights=False)

    @cached_property
    def _tied_between_layers(self) -> dict[str, str]:
        layers = dict(self.module.named_modules())  # each under its first name only
        return {a: name for a, name in self.aliases.items() if a.rpartition(".")[0] in layers}

    def outputs(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        tensors = self.views(self.tensor(parameters))
        outputs = np.empty((len(x), self._width), np.float32)
        step = max(1, CHUNK // self.numbers_per_row)
        self.module.eval()
        with seeded(0, self.device), torch.no_grad():
            for first in range(0, len(x), step):
                rows = self.tensor(x[first : first + step])
                result = self.call(tensors, rows)
                outputs[first : first + step] = result.reshape(len(rows), -1).cpu().numpy()
        return outputs

    def penalties(self, parameters: Stack) -> tuple[Tensor | float, Stack]:
        """For each client, the module's `penalty`, if it has one, and its gradient."""
        penalty = getattr(self.module, "penalty", None)
        if not callable(penalty):
            return 0.0, []
        weights = [each.detach().requires_grad_() for each in parameters[: self.trainable_tensors]]
        rows = torch.cat([each.reshape(len(each), -1) for each in weights], dim=1)
        # One that forgot `dim=1` would mix the clients.
        values = (
            penalty(rows) if self.vetted else torch.stack([penalty(r).sum() for r in rows.split(1)])
        )
        return values.detach(), list(torch.autograd.grad(values.sum(), weights))

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For each row: half the squared error, or the cross-entropy."""
        outputs = outputs.reshape(len(y), -1)
        if self.schema.classes is None:
            return (outputs[:, 0] - y).square() / 2
        if outputs.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(
                outputs[:, 0], y.to(outputs.dtype), reduction="none"
            )
        return functional.cross_entropy(outputs, y, reduction="none")


def _construct(target: str, arguments: dict[str, Any], schema: Schema) -> nn.Module:
    factory = locate(target, "model._target_")
    known = dict(zip(SUPPLIED, (tuple(schema.shape), schema.inputs, schema.outputs), strict=True))
    declared = inspect.signature(factory).parameters
    module = factory(**{k: v for k, v in known.items() if k in declared}, **arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"model._target_={target} must give a torch.nn.Module.")
    return module.float().cpu()


def _trial_run(module: nn.Module, name: str, schema: Schema) -> tuple[int, int]:
    """How many numbers a row takes on its way through the module, and how many come out."""
    numbers = [schema.inputs]

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not list(layer.children()):
            numbers.append(output.numel() // 2)

    hooks = [layer.register_forward_hook(count) for layer in module.modules()]
    fix = "A constructor that declares `input_shape`, `inputs` or `outputs` is given them."
    try:
        with torch.no_grad():
            output = module.eval()(torch.zeros(2, *schema.shape))
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"{name} can't take rows of shape {tuple(schema.shape)}: {error}\n{fix}"
        ) from None
    for hook in hooks:
        hook.remove()
    allowed = {(2, schema.outputs), (2, len(schema.classes or [0]))}
    if schema.outputs == 1:
        allowed.add((2,))  # type: ignore[arg-type]
    if not isinstance(output, Tensor) or tuple(output.shape) not in allowed:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"For 2 rows {name} gives {got}, not (2, {schema.outputs}). {fix}")
    return sum(numbers), output.numel() // 2
