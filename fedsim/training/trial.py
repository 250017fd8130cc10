"""Choosing how a module trains. A fast path must be known to be safe, and pass a trial too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.devices import seeded
from fedsim.data.rows import CHUNK
from fedsim.models import probing
from fedsim.models.isolation import has_global_hooks
from fedsim.models.network import Network
from fedsim.training import plain, tracing
from fedsim.training.dense import DenseKernel
from fedsim.training.feed import Batch
from fedsim.training.kernels import BatchedKernel, Kernel
from fedsim.training.layers import has_batched_form
from fedsim.training.tracing import layer_name

# The fastest first. A `forward` that calls `view` on an image needs the ordinary layout.
KERNELS: list[Callable[[Network], Kernel]] = [
    DenseKernel,
    lambda network: BatchedKernel(network, channels_last=True),
    lambda network: BatchedKernel(network, channels_last=False),
]
BATCH_SIZES = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256, 2048)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class Path:
    kernel: Kernel | None  # None is the plain loop
    obstacle: str = ""  # to any kernel

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether the module is known to treat rows one by one, in layers with batched forms."""
        return self.kernel is not None and self.kernel.keeps_rows_apart

    def __str__(self) -> str:
        if self.kernel is None:
            return f"in a plain loop, one client at a time, as {self.obstacle}"
        return "batched, many clients at a time"


def choose_path(network: Network, protects: bool = False) -> Path:
    """It never depends on anyone's rows, so the server and all nodes choose alike."""
    if protects and not network.vetted:
        return Path(None, "real noise needs your own code to see one unit at a time")
    if "path" not in network.kernels:
        with seeded(0, network.device):
            obstacle = next(_obstacles(network), None)
            network.kernels["path"] = Path(None, obstacle) if obstacle else _tried(network)
        network.load(network.tensor(network.initial))
        network.module.zero_grad()
    return network.kernels["path"]


def trial_batch(network: Network, clients: int, rows: int) -> Batch:
    """Random rows that the module accepts, all with weight 1."""
    task, shape = network.schema.task, (clients, rows)
    x = probing.sample(network.module, network.inputs, clients * rows).unflatten(0, shape)
    y = torch.randn(*shape, *task.shape, device=network.device)
    if classes := network.schema.classes:
        y = torch.randint_like(y, len(classes), dtype=torch.int64)
    weights = torch.ones(shape, device=network.device)
    return Batch(x, y, weights, [rows] * clients, list(range(clients)))


def plain_gradients(network: Network, points: Tensor, batch: Batch) -> Tensor:
    gradients = []
    for client, at in enumerate(points):
        one = slice(client, client + 1)
        network.load(at)
        network.module.zero_grad()
        own = Batch(
            batch.x[one].clone(), batch.y[one], batch.weights[one], batch.real_rows[one], [0]
        )
        plain.backward(network, own, penalised=False)
        gradients.append(plain.gradient_and_buffer_changes(network, at))
    return torch.stack(gradients)


def _obstacles(network: Network) -> Iterator[str]:
    module, effects = network.module, network.effects
    if has_global_hooks():
        yield "there are hooks on all modules"
    for name, layer in module.named_modules():
        if not has_batched_form(layer):
            yield f"{layer_name(name, layer)} has no batched form"
        if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in HOOKS):
            yield f"{layer_name(name, layer)} has a hook"
    for name, weights in module.named_parameters():
        if weights._backward_hooks or weights._post_accumulate_grad_hooks:
            yield f"the parameter {name} has a hook"
    for name in (*effects.tensors, *effects.attributes):
        yield f"its `forward` changes {name}"
    if effects.draws:
        yield "it draws Python's or NumPy's random numbers"
    if network.objective.by_batch:
        yield "its `loss` gives one value for a batch, and not one for each row"
    if not network.vetted:
        batch = trial_batch(network, 1, tracing.ROWS)
        try:
            reason = tracing.row_mixing(network, batch.x[0], batch.y[0]) or _counts_rows(network)
        except Exception as error:  # real rows may yet suit it
            reason = f"it fails on trial rows ({error})"
        if reason:
            yield reason


def _counts_rows(network: Network) -> str | None:
    """No trace shows a test such as `len(x) == 1`, so one row is tried in batches of many sizes."""
    most = int(np.clip(CHUNK // network.numbers_per_row, 2, BATCH_SIZES[-1]))
    x, module = trial_batch(network, 1, most).x[0], network.module.train()
    with torch.no_grad(), _without_dropout(module):
        sizes = [size for size in BATCH_SIZES if size < most] + [most]
        alone, *others = (probing.first_tensor(module(x[:size].clone()))[0] for size in sizes)
    slack = 1e-4 * float(alone.nan_to_num(0, 0, 0).abs().max()) + 1e-7
    if all(torch.allclose(other, alone, 0, slack, equal_nan=True) for other in others):
        return None
    return "a row's output depends on the size of its batch"


def _tried(network: Network) -> Path:
    """Two clients' gradients on random rows, with the dropout layers switched off."""
    at, count = network.tensor(network.initial).repeat(2, 1), network.trainable
    at[:, :count] *= 1 + 0.1 * torch.randn_like(at[:, :count])
    at[:, :count] += 0.01 * torch.randn_like(at[:, :count])
    batch = trial_batch(network, 2, 3)
    batch.weights[1, 2], batch.real_rows[1] = 0, 2
    for make in KERNELS:
        with suppress(Exception):  # whatever the reason, the loop can run what this can't
            kernel, found = make(network), torch.zeros_like(at)
            with _without_dropout(network.module), _without_dropout(kernel.module):
                expected = plain_gradients(network, at, batch)
                kernel.add_gradients(network.stack(at), batch, network.stack(found), 1.0)
            if (found - expected).norm() <= 1e-3 * expected.norm():
                return Path(kernel)
    return Path(None, "its batched form gives other gradients on trial rows")


@contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    layers = [(m, m.p) for m in module.modules() if isinstance(m, nn.Dropout | nn.Dropout2d)]
    try:
        for layer, _ in layers:
            layer.p = 0.0
        yield
    finally:
        for layer, p in layers:
            layer.p = p
