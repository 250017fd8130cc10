"""Choosing how a module trains. A fast path must be known to be safe, and pass a trial too."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.devices import CPU, seeded
from fedsim.data.rows import CHUNK
from fedsim.models import probing, sealing
from fedsim.models.isolation import has_global_hooks
from fedsim.models.network import Network
from fedsim.training import plain
from fedsim.training.batched import BatchedKernel, DenseKernel, Kernel
from fedsim.training.layers import has_batched_form
from fedsim.training.mapped import MappedKernel
from fedsim.training.plain import Batch
from fedsim.training.tracing import MORE_ROWS, ROWS, Operations, layer_name, mixing_in, row_mixing

# The fastest first. A `forward` that calls `view` on an image needs the ordinary layout.
KERNELS: list[Callable[[Network], Kernel]] = [
    DenseKernel,
    lambda network: BatchedKernel(network, channels_last=True),
    lambda network: BatchedKernel(network, channels_last=False),
]
BATCH_SIZES = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256, 2048)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Past these, a step's time is its arithmetic, which torch's own layers do better.
MOST_MAPPED_PER_ROW, MOST_MAPPED_PARAMETERS = 2**15, 2**17
TRAINS_ALONE = 2**22  # parameters, from which a chunk has room for only one client


@dataclass(frozen=True)
class TrainingPath:
    kernel: Kernel | None  # None is the plain loop
    obstacle: str = ""  # to any kernel

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether the module is known to treat rows one by one, in layers with batched forms."""
        return self.kernel is not None and self.kernel.keeps_rows_apart

    def __str__(self) -> str:
        if self.kernel is None:
            return f"in a plain loop, one client at a time, as {self.obstacle}"
        how = " with `vmap`" if isinstance(self.kernel, MappedKernel) else ""
        return f"batched{how}, many clients at a time"


def choose_path(network: Network, protects: bool = False) -> TrainingPath:
    """It never depends on anyone's rows, so the server and all nodes choose alike."""
    if protects and not keeps_units_apart(network):
        return TrainingPath(None, "real noise needs your own code to see one unit at a time")
    if "path" not in network.kernels:
        with network.on_cpu(), seeded(0, CPU):
            path = network.kernels["path"] = _chosen(network)
        if path.kernel is not None:
            path.kernel.module.to(network.device)
    return network.kernels["path"]


def keeps_units_apart(network: Network) -> bool:
    """Whether real noise can rest on a batch's rows not acting on each other.

    A trial of a user's code can't show that. So the code is sealed, and the record is traced.
    """
    if network.vetted or network.has_known_encoder:
        return True
    if "sealed" not in network.kernels:
        with network.on_cpu(), seeded(0, CPU):
            network.kernels = {"sealed": _sealed(network)}  # earlier kernels hold its own code
    return network.kernels["sealed"]


def _sealed(network: Network) -> bool:
    module = network.module
    if network.objective.own_loss or any(obstacles(network)) or any(_obstacles_by_layer(network)):
        return False
    batch, point = trial_batch(network, 1, ROWS), trial_points(network, 1)

    def behaviour() -> Tensor:
        module.train()  # a `forward` that sets a layer's mode has also done so while recorded
        gradient, x = plain_gradients(network, point, batch), batch.x[0].clone()
        return torch.cat([gradient[0], module.eval()(x).detach().flatten()])

    def operations() -> list[list[str]]:
        """A record may lack a step that only rare rows would show, as one under `isinstance`."""
        return [Operations(module.train(mode), batch.x[0].clone()).names for mode in (False, True)]

    with suppress(Exception):  # whatever the reason, it can take one unit at a time
        before, steps = behaviour(), operations()
        sealing.seal(module)
        is_same = torch.equal(before, behaviour()) and steps == operations()
        samples = trial_inputs(network)
        mixes = any(mixes_rows(module.train(mode), samples) for mode in (False, True))
        if is_same and not mixes and not any(_obstacles_by_layer(network)):
            return True
    sealing.unseal(module)
    return False


def trial_inputs(network: Network) -> list[Tensor]:
    """For `mixes_rows`: two batches to trace, and the largest that it tries."""
    return [trial_batch(network, 1, rows).x[0] for rows in (ROWS, MORE_ROWS, _most_rows(network))]


def mixes_rows(module: nn.Module, samples: list[Tensor]) -> bool:
    """Whether a row's output may depend on its batch, in the mode that the module is in."""
    *traced, largest = samples
    return any(mixing_in(module, x.clone()) for x in traced) or _counts_rows(module, largest)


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
    return plain.batch_gradients(network, points, batch)[0]


def _chosen(network: Network) -> TrainingPath:
    if obstacle := next(obstacles(network), None):
        return TrainingPath(None, obstacle)
    by_layer = next(_obstacles_by_layer(network), None)
    # A plain stack has no `forward` of its own to vouch for, and may hold BatchNorm.
    makers = [make for make in KERNELS if make is DenseKernel or not by_layer]
    kernel = _tried(network, makers)
    if kernel is None:
        if obstacle := _obstacle_to_mapping(network):
            return TrainingPath(None, f"{by_layer}, and {obstacle}" if by_layer else obstacle)
        kernel = MappedKernel(network)
    if not kernel.keeps_rows_apart:
        with suppress(Exception):  # it will fail again if a real batch is so small
            network.load(network.tensor(network.initial))
            kernel.skips_lone_rows = plain.backward(network, trial_batch(network, 1, 1)) is None
    return TrainingPath(kernel)


def obstacles(network: Network) -> Iterator[str]:
    """To any kernel."""
    module, effects = network.module, network.effects
    if network.is_adapted:
        yield "it takes several tensors, or gives a dict"
    if has_global_hooks():
        yield "there are hooks on all modules"
    for name, layer in module.named_modules():
        if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in HOOKS):
            yield f"{layer_name(name, layer)} has a hook"
    for name, weights in module.named_parameters():
        if weights._backward_hooks or weights._post_accumulate_grad_hooks:
            yield f"the parameter {name} has a hook"
    for name in (*effects.tensors, *effects.attributes):
        place, _, key = name.rpartition(".")
        if not (key in STATISTICS and type(module.get_submodule(place)) in NORMS):
            yield f"its `forward` changes {name}"
    if effects.draws:
        yield "it draws Python's or NumPy's random numbers"


def _obstacles_by_layer(network: Network) -> Iterator[str]:
    """To laying many clients' rows end to end."""
    for name, layer in network.module.named_modules():
        if not has_batched_form(layer):
            yield f"{layer_name(name, layer)} has no batched form"
    if network.mixing.in_loss:
        yield "its `loss` for a row depends on the other rows"
    if network.objective.by_batch:
        yield "its `loss` gives one value for a batch, and not one for each row"
    if not network.vetted:
        batch = trial_batch(network, 1, ROWS)
        try:
            reason = row_mixing(network, batch.x[0], batch.y[0])
            if not reason:
                x = trial_batch(network, 1, _most_rows(network)).x[0]
                if _counts_rows(network.module.train(), x):
                    reason = "a row's output depends on the size of its batch"
        except Exception as error:  # real rows may yet suit it
            reason = f"it fails on trial rows ({error})"
        if reason:
            yield reason


def _most_rows(network: Network) -> int:
    return int(np.clip(CHUNK // network.numbers_per_row, 2, BATCH_SIZES[-1]))


def _counts_rows(module: nn.Module, x: Tensor) -> bool:
    """No trace shows a test such as `len(x) == 1`, so one row is tried in batches of many sizes."""
    with torch.no_grad(), _without_dropout(module):
        sizes = [size for size in BATCH_SIZES if size < len(x)] + [len(x)]
        alone, *others = (probing.first_tensor(module(x[:size].clone()))[0] for size in sizes)
    slack = 1e-4 * float(alone.nan_to_num(0, 0, 0).abs().max()) + 1e-7
    return not all(torch.allclose(other, alone, 0, slack, equal_nan=True) for other in others)


def _tried(network: Network, makers: list[Callable[[Network], Kernel]]) -> Kernel | None:
    """Two clients' gradients on random rows, with the dropout layers switched off."""
    clients = 1 if network.size > TRAINS_ALONE else 2
    at, batch = trial_points(network, clients), trial_batch(network, clients, 4)
    batch.weights[-1, 3], batch.real_rows[-1] = 0, 3
    for make in makers:
        with suppress(Exception):  # whatever the reason, the loop can run what this can't
            kernel = make(network)
            with _without_dropout(network.module), _without_dropout(kernel.module):
                expected, found = plain_gradients(network, at, batch), torch.zeros_like(at)
                kernel.add_gradients(network.stack(at), batch, network.stack(found), 1.0)
            if agree(network, found, expected):
                return kernel
    return None


def _obstacle_to_mapping(network: Network) -> str | None:
    """Dropout stays on in this trial, as `vmap` is given the plain loop's own masks."""
    numbers = sum(each.numel() for each in network.module.parameters())
    if network.numbers_per_row > MOST_MAPPED_PER_ROW or numbers > MOST_MAPPED_PARAMETERS:
        return "it is too large to gain from `vmap`"
    at, batch = trial_points(network, 2), trial_batch(network, 2, 4)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # it would loop
            found = MappedKernel(network).together(network.stack(at), batch)[1]
        expected = plain_gradients(network, at, batch)
    except Exception as error:  # whatever the reason, the loop can run what this can't
        reason = str(error).partition("\n")[0].partition(". ")[0].removeprefix("vmap: ")
        return f"`vmap` can't run it ({reason})"
    if agree(network, torch.cat([each.reshape(2, -1) for each in found], 1), expected):
        return None
    return "`vmap` gives other gradients on trial rows"


def trial_points(network: Network, clients: int) -> Tensor:
    at = network.shared(network.initial).repeat(clients, 1)
    for weights in network.stack(at)[: network.trainable_tensors]:
        noise = torch.randn_like(weights)
        weights.addcmul_(weights, noise, value=0.1).add_(noise.normal_(), alpha=0.01)
    return at


def agree(network: Network, found: Tensor, expected: Tensor) -> bool:
    """The gradients, and on their own scale the buffers' changes. `found` is used up."""
    parts = np.s_[:, : network.trainable], np.s_[:, network.trainable :]
    gaps = found.sub_(expected)
    return all(gaps[part].norm() <= 1e-3 * expected[part].norm() for part in parts)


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
