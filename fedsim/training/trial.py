"""Choosing how a module trains. A fast path must be known to be safe, and pass a trial too."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.base.devices import seeded
from fedsim.data.rows import CHUNK
from fedsim.models import probing
from fedsim.models.isolation import has_global_hooks
from fedsim.models.network import Network
from fedsim.training import plain
from fedsim.training.batched import BatchedKernel, DenseKernel, Kernel
from fedsim.training.layers import has_batched_form
from fedsim.training.mapped import MappedKernel
from fedsim.training.plain import Batch

# -- Showing that a `forward` treats rows one by one, from the operations that it runs.
#
# Many clients' rows can then pass through it together. An operation that isn't listed here counts
# as one that mixes rows, and so does any branch on a row's values.


def _names(text: str) -> set[str]:
    return set(text.split())


ROWS = 13  # so that few other axes are as long
ABOUT_A_TENSOR = {"get", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}
ELEMENTWISE = _names(
    """add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv true_divide
    pow rpow neg abs sign square sqrt rsqrt reciprocal exp expm1 log log1p log2 sin cos erf floor
    ceil round clamp clip clamp_min clamp_max minimum maximum where masked_fill nan_to_num eq ne lt
    le gt ge and or invert logical_not relu relu6 leaky_relu elu selu celu gelu silu mish tanh
    sigmoid softplus softsign hardtanh hardswish hardsigmoid logsigmoid log_sigmoid threshold clone
    contiguous detach to float long bool int double type_as zeros_like ones_like full_like
    binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss huber_loss"""
)
# These change the first axis's length if they act along it.
BY_SHAPE = _names(
    """get view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute
    movedim expand expand_as cat concat stack chunk split unbind sum mean prod amax amin max min
    argmax std var norm linalg_norm linalg_vector_norm logsumexp pad interpolate one_hot linear
    conv1d conv2d layer_norm group_norm embedding max_pool1d max_pool2d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d cross_entropy
    nll_loss new_zeros new_ones new_full bmm"""
)
ALONG_AN_AXIS = {"softmax": 1, "log_softmax": 1, "cumsum": 1, "normalize": 2}  # where `dim` comes
FILLED = {"zeros", "ones", "full"}


class Mixes(Exception):
    """With the reason, in words."""


def row_mixing(network: Network, x: Tensor, y: Tensor) -> str | None:
    """Why the module and its loss aren't known to keep ROWS rows apart, or None if they are."""
    module, tracer = network.module.train(), _Tracer(network.module, x)
    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(tracer.enter))
            hooks.enter_context(layer.register_forward_hook(tracer.leave))
        try:
            with tracer:
                outputs = module(x)
                if network.objective.own_loss:
                    tracer.layers.append(module)
                    tracer.by_row[id(y)] = y
                    network.objective.losses(outputs, y)
        except Mixes as reason:
            return f"{tracer.where} {reason}"
        calls = tracer.calls
        parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        loss = network.objective.losses(outputs, y).sum()
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    if tracer.calls > calls:
        return "it runs some layers again to find their gradients"
    # torch.optim leaves such a parameter alone, where a gradient of zero would let it decay.
    unused = [name for name, each in zip(parameters, gradients, strict=True) if each is None]
    return f"{unused[0]} has no gradient" if unused else None


def layer_name(name: str, layer: nn.Module) -> str:
    return f"layer {name} ({type(layer).__name__})" if name else type(layer).__name__


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self._names = {layer: name for name, layer in module.named_modules()}
        self._trained = {id(p) for p in module.parameters() if p.requires_grad}
        self.by_row = {id(x): x}  # tensors that depend on the rows, kept so that no id comes twice
        self.layers: list[nn.Module] = []  # those that are running, the innermost last
        self.calls, self.where = 0, ""

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        self.layers.append(layer)
        self.calls += 1

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self.layers.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, layer = kwargs or {}, self.layers[-1]
        name, self.where = func.__name__.strip("_"), layer_name(self._names[layer], layer)
        if type(layer) in (nn.Dropout, nn.Dropout2d):  # batched with each client's own masks
            name, kwargs = "clone", kwargs | {"training": False}
        generator, result = torch.get_rng_state(), func(*args, **kwargs)
        given, made = list(_tensors([args, kwargs])), list(_tensors(result))
        if not torch.equal(generator, torch.get_rng_state()):
            raise Mixes(f"draws random numbers with `{name}`")
        if name in ABOUT_A_TENSOR and not made:
            return result
        rows = [each for each in given if id(each) in self.by_row]
        weights = {id(each) for each in given} & self._trained
        if weights - {id(p) for p in layer.parameters(recurse=False)}:
            raise Mixes("uses another layer's parameters directly")
        if not rows:
            if weights or (name not in FILLED and any(ROWS in each.shape for each in made)):
                raise Mixes(f"calls `{name}` on something other than the rows")
            return result
        if not torch.is_grad_enabled():
            raise Mixes("has a gradient of its own making")
        keeps_rows = made and all(each.shape[:1] == (ROWS,) for each in made)
        in_place = any(each is given[0] and each is not rows[0] for each in made)
        if in_place or not (keeps_rows and _acts_within_rows(name, args, kwargs, rows, made[0])):
            raise Mixes(f"calls `{name}`, which isn't known to keep rows apart there")
        self.by_row |= {id(each): each for each in made}
        return result


def _acts_within_rows(name: str, args: Any, kwargs: Any, rows: list[Tensor], made: Tensor) -> bool:
    if name in ELEMENTWISE:  # or broadcasting would move the rows to another axis
        return all(each.dim() == made.dim() for each in rows)
    if name in ALONG_AN_AXIS:
        place = ALONG_AN_AXIS[name]
        axis = args[place] if len(args) > place else kwargs.get("dim")
        return isinstance(axis, int) and axis % made.dim() != 0
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        plain = all(isinstance(each, int | slice | type(...) | None) for each in index)
        return plain and index[0] in (slice(None), ...)
    if name == "matmul":
        alike = len(rows) == 2 and rows[0].dim() == rows[1].dim() > 2
        return alike or (rows[0] is args[0] and len(rows) == 1 and args[1].dim() <= 2)
    return name in BY_SHAPE


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


# -- The choice, and its trials.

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
    if protects and not network.vetted:
        return TrainingPath(None, "real noise needs your own code to see one unit at a time")
    if "path" not in network.kernels:
        with seeded(0, network.device):
            network.kernels["path"] = _chosen(network)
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
    return plain.batch_gradients(network, points, batch)[0]


def _chosen(network: Network) -> TrainingPath:
    if obstacle := next(_obstacles(network), None):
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


def _obstacles(network: Network) -> Iterator[str]:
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
            reason = row_mixing(network, batch.x[0], batch.y[0]) or _counts_rows(network)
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


def _tried(network: Network, makers: list[Callable[[Network], Kernel]]) -> Kernel | None:
    """Two clients' gradients on random rows, with the dropout layers switched off."""
    at, batch = _trial_points(network), trial_batch(network, 2, 4)
    batch.weights[1, 3], batch.real_rows[1] = 0, 3
    for make in makers:
        with suppress(Exception):  # whatever the reason, the loop can run what this can't
            kernel, found = make(network), torch.zeros_like(at)
            with _without_dropout(network.module), _without_dropout(kernel.module):
                expected = plain_gradients(network, at, batch)
                kernel.add_gradients(network.stack(at), batch, network.stack(found), 1.0)
            if _agree(network, found, expected):
                return kernel
    return None


def _obstacle_to_mapping(network: Network) -> str | None:
    """Dropout stays on in this trial, as `vmap` is given the plain loop's own masks."""
    numbers = sum(each.numel() for each in network.module.parameters())
    if network.numbers_per_row > MOST_MAPPED_PER_ROW or numbers > MOST_MAPPED_PARAMETERS:
        return "it is too large to gain from `vmap`"
    at, batch = _trial_points(network), trial_batch(network, 2, 4)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # it would loop
            found = MappedKernel(network).together(network.stack(at), batch)[1]
        expected = plain_gradients(network, at, batch)
    except Exception as error:  # whatever the reason, the loop can run what this can't
        reason = str(error).partition("\n")[0].partition(". ")[0].removeprefix("vmap: ")
        return f"`vmap` can't run it ({reason})"
    if _agree(network, torch.cat([each.reshape(2, -1) for each in found], 1), expected):
        return None
    return "`vmap` gives other gradients on trial rows"


def _trial_points(network: Network) -> Tensor:
    at, count = network.tensor(network.initial).repeat(2, 1), network.trainable
    at[:, :count] *= 1 + 0.1 * torch.randn_like(at[:, :count])
    at[:, :count] += 0.01 * torch.randn_like(at[:, :count])
    return at


def _agree(network: Network, found: Tensor, expected: Tensor) -> bool:
    """The gradients, and on their own scale the buffers' changes."""
    parts = np.s_[:, : network.trainable], np.s_[:, network.trainable :]
    return all((found - expected)[part].norm() <= 1e-3 * expected[part].norm() for part in parts)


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
