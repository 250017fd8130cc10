"""What a `forward` does with its rows, as the operations that it runs show.

If it treats them one by one, many clients' rows can pass through it together. An operation that
isn't listed here counts as one that mixes rows, and so does any branch on a row's values.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.models.network import Network


def _names(text: str) -> set[str]:
    return set(text.split())


ROWS = 13  # so that few other axes are as long
MORE_ROWS = 17  # for a second look, as no other axis is as long as both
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
    argmax std var norm linalg_norm linalg_vector_norm logsumexp interpolate one_hot
    layer_norm group_norm max_pool1d max_pool2d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d cross_entropy
    nll_loss new_zeros new_ones new_full bmm"""
)
# Given an axis more, these would carry all the rows to each.
BROADCASTING = {"expand", "expand_as", "max", "min"}
WITH_WEIGHTS = {"linear", "conv1d", "conv2d", "embedding"}
ALONG_AN_AXIS = {"softmax": 1, "log_softmax": 1, "cumsum": 1, "normalize": 2}  # where `dim` comes
FILLED = {"zeros", "ones", "full"}


class Mixes(Exception):
    """With the reason, in words."""


def row_mixing(network: Network, x: Tensor, y: Tensor) -> str | None:
    """Why the module and its loss aren't known to keep the rows apart, or None if they are."""
    module, tracer = network.module.train(), _Tracer(network.module, x)
    with _following(module, tracer):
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


def mixing_in(module: nn.Module, x: Tensor) -> bool:
    """As `row_mixing`, for a `forward` alone, in the mode that it is in."""
    try:
        with _following(module, tracer := _Tracer(module, x)), tracer:
            module(x)
    except Mixes:
        return True
    return False


@contextmanager
def _following(module: nn.Module, follower: Any) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(follower.enter))
            hooks.enter_context(layer.register_forward_hook(follower.leave))
        yield


def layer_name(name: str, layer: nn.Module) -> str:
    return f"layer {name} ({type(layer).__name__})" if name else type(layer).__name__


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self._names = {layer: name for name, layer in module.named_modules()}
        self._trained = {id(p) for p in module.parameters() if p.requires_grad}
        self._rows = len(x)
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
            if weights or (name not in FILLED and any(self._rows in each.shape for each in made)):
                raise Mixes(f"calls `{name}` on something other than the rows")
            return result
        if not torch.is_grad_enabled():
            raise Mixes("has a gradient of its own making")
        keeps_rows = made and all(each.shape[:1] == (self._rows,) for each in made)
        in_place = any(each is given[0] and each is not rows[0] for each in made)
        if in_place or not (keeps_rows and _acts_within_rows(name, args, kwargs, rows, made[0])):
            raise Mixes(f"calls `{name}`, which isn't known to keep rows apart there")
        self.by_row |= {id(each): each for each in made}
        return result


def _acts_within_rows(name: str, args: Any, kwargs: Any, rows: list[Tensor], made: Tensor) -> bool:
    if name in ELEMENTWISE:  # or broadcasting would move the rows to another axis
        return all(each.dim() == made.dim() for each in rows)
    if name in BROADCASTING:
        return all(each.dim() >= made.dim() for each in rows)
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
    if name == "pad":  # along the first axis, it could shift the rows
        return len(args[1] if args[1:] else kwargs["pad"]) < 2 * made.dim()
    if name in WITH_WEIGHTS:  # which would carry all the rows to each
        return len(rows) == 1 and rows[0] is args[0]
    return name in BY_SHAPE


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


# -- What is done to the rows, even where it changes none of a trial's values.


class Operations(TorchFunctionMode):
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.names: list[str] = []
        self._by_row = {id(x): x}
        with self:
            module(x)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = {id(each): each for each in _tensors(result)}
        is_query = func.__name__.strip("_") in ABOUT_A_TENSOR and not made
        if not is_query and any(id(each) in self._by_row for each in _tensors([args, kwargs])):
            self.names.append(func.__name__)
            self._by_row |= made
        return result


# -- Which frozen layers the rows pass before anything else sees them.

TO_PYTHON = _names("bool int index float item tolist numpy array equal allclose is_nonzero")


class Watch(TorchFunctionMode):
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self._chain: list[nn.Module] = []
        self._passed = [x]  # what each layer of the chain was given, and last what came out
        self._inside: nn.Module | None = None
        self._calls: Counter[nn.Module] = Counter()
        self._used: set[int] = set()  # tensors that an operation outside the chain has taken
        self.reads_values = False  # as a branch does, which other rows may take another way
        with _following(module, self), self:
            module(x)

    def first_frozen_layers(self) -> Iterator[nn.Module]:
        for layer, given in zip(self._chain, self._passed, strict=False):
            if id(given) in self._used or self._calls[layer] > 1:
                return
            yield layer

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        self._calls[layer] += 1
        is_next = self._inside is None and [*map(id, inputs)] == [id(self._passed[-1])]
        has_state = list(layer.buffers()) or any(p.requires_grad for p in layer.parameters())
        if is_next and not has_state and id(inputs[0]) not in self._used:
            self._inside = layer

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if layer is self._inside:
            self._chain.append(layer)
            self._passed.append(output)
            self._inside = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._inside is None:
            self._used |= {*map(id, _tensors([args, kwargs]))} & {*map(id, self._passed)}
        result = func(*args, **(kwargs or {}))
        self.reads_values |= func.__name__.strip("_") in TO_PYTHON and not isinstance(
            result, Tensor
        )
        return result
