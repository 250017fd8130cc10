"""What runs in place of torch's functions under `vmap`, where its own rules won't do."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsim.base.devices import global_generator

# -- Stepping out of `vmap`, where a tensor looks like one client's, to work on all clients'.


class _Lifted(torch.autograd.Function):
    """Only a rule for `vmap`. Autograd follows the operations that the rule runs."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        raise NotImplementedError("a layer gets the same inputs and weights for all clients")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
        function, *rest = (
            _clients_first(each, axis, info.batch_size) if isinstance(each, Tensor) else each
            for each, axis in zip(arguments, in_dims, strict=True)
        )
        return function(*rest), 0  # type: ignore[operator]


def for_all_clients(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` gets and gives tensors with a first axis of clients."""
    return _Lifted.apply(function, *arguments)


def _clients_first(tensor: Tensor, axis: int | None, clients: int) -> Tensor:
    return tensor.expand(clients, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


# -- Quicker forms of what a step under `vmap` spends most on. A CPU is slow at torch's own.


def quick_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = functional.linear(input, weight)
    if bias is None:
        return out
    # A Parameter is frozen, so `out` may be shared by all clients, and too small for the sum.
    return out + bias if isinstance(weight, nn.Parameter) else out.add_(bias)


def softmax(scores: Tensor) -> Tensor:
    """Along the last axis, which may be short."""
    return for_all_clients(_Softmax.apply, scores)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (weights,) = ctx.saved_tensors
        products = gradients[0] * weights
        return products.addcmul_(weights, products.sum(-1, keepdim=True), value=-1)


# -- Torch's recurrent layers under `vmap`, which has no rule for them.

aten = torch.ops.aten
Dropout = Callable[[Tensor, float], Tensor]
# Of rows × width² for each thread: torch's fused LSTM is then quicker, though a client at a time.
FUSED_FROM = 2**15


def recurrent(
    direction: Callable[..., tuple[Tensor, ...]],
    drop: Dropout,
    x: Tensor,
    start: Tensor | tuple[Tensor, ...],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """From `x` on, the arguments are those of `torch.lstm` and `torch.gru`."""
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    if not isinstance(weights, list) or len(weights) != layers * ways * each:
        raise NotImplementedError("packed sequences or projections")
    starts, ends = [start] if isinstance(start, Tensor) else start, []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        if layer and training and dropout:
            x = drop(x.contiguous(), dropout)
        outputs = []
        for way in range(ways):
            place = layer * ways + way
            own = [*weights[place * each : (place + 1) * each], None, None][:4]
            states = (state[place] for state in starts)
            out, *end = for_all_clients(direction, x.flip(0) if way else x, *own, *states)
            outputs.append(out.flip(0) if way else out)
            ends.append(end)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


# Each of these is one direction of one layer. Its x has the axes clients, time, rows and features.


def lstm(
    x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any, h: Tensor, c: Tensor
) -> tuple[Tensor, ...]:
    if x.is_cpu and h[0].numel() * h.shape[2] >= FUSED_FROM * torch.get_num_threads():
        weights = [each for each in (w_x, w_h, b_x, b_h) if each is not None]
        ends = [
            torch.lstm(rows, (h0, c0), own, b_x is not None, 1, 0.0, True, False, False)
            for rows, h0, c0, *own in zip(x, h[:, None], c[:, None], *weights, strict=True)
        ]
        out, h, c = map(torch.stack, zip(*ends, strict=True))
        return out, h[:, 0], c[:, 0]
    x = x.flatten(1, 2)
    if b_x is not None:  # as the weight of an input of 1, which saves two passes over the gates
        x, w_x = functional.pad(x, (0, 1), value=1), torch.cat([w_x, (b_x + b_h)[..., None]], 2)
    out, c = _Lstm.apply((x @ w_x.mT).unflatten(1, (-1, h.shape[1])), w_h, h, c)
    return out, out[:, -1], c


def gru(x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any, h: Tensor) -> tuple[Tensor, ...]:
    outputs, w_h = [], w_h.mT
    for given in _affine(x.flatten(1, 2), w_x.mT, b_x).unflatten(1, x.shape[1:3]).unbind(1):
        sizes = [2 * h.shape[2], h.shape[2]]
        gates, new = given.split(sizes, 2)
        own_gates, own_new = _affine(h, w_h, b_h).split(sizes, 2)
        reset, update = (gates + own_gates).sigmoid().chunk(2, 2)
        h = torch.lerp(new.addcmul(reset, own_new).tanh(), h, update)
        outputs.append(h)
    return torch.stack(outputs, 1), h


def _affine(x: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    return x @ matrices if bias is None else torch.baddbmm(bias[:, None], x, matrices)


class _Lstm(torch.autograd.Function):
    """Backpropagation through time by hand, so that one product gives the weights' gradient.

    `given` is the inputs' part of the gates. It uses tanh(x) = 2σ(2x) − 1, as σ is far quicker.
    """

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, w_h: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor]:
        states, ctx.steps = [h], []
        matrices, minus_one = w_h.mT.contiguous(), h.new_full((), -1)
        for now in given.unbind(1):
            gates = torch.bmm(states[-1], matrices).add_(now)
            enter, forget, new, show = gates.chunk(4, 2)
            new *= 2
            gates.sigmoid_()
            new = torch.add(minus_one, new, alpha=2)
            before, c = c, (forget * c).addcmul_(enter, new)
            shown = torch.add(minus_one, (c + c).sigmoid_(), alpha=2)
            states.append(show * shown)
            ctx.steps.append((gates, new, before, shown))
        ctx.save_for_backward(w_h, torch.stack(states[:-1], 1))
        return torch.stack(states[1:], 1), c

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (w_h, states), (d_out, d_c) = ctx.saved_tensors, gradients
        d_given = states.new_empty(*states.shape[:3], w_h.shape[1])
        d_h, d_c = torch.zeros_like(d_c), d_c.clone()
        d_gates = torch.empty_like(ctx.steps[0][0])
        d_enter, d_forget, d_new, d_show = d_gates.chunk(4, 2)
        for time, (gates, new, before, shown) in reversed(list(enumerate(ctx.steps))):
            enter, forget, _, show = gates.chunk(4, 2)
            d_h += d_out[:, time]
            torch.mul(d_h, shown, out=d_show)
            d_c += aten.tanh_backward.default(d_h.mul_(show), shown)
            torch.mul(d_c, new, out=d_enter)
            torch.mul(d_c, before, out=d_forget)
            torch.mul(d_c, enter, out=d_new).mul_(4)
            aten.sigmoid_backward.grad_input(d_gates, gates, grad_input=d_gates)
            d_given[:, time] = d_gates
            d_c *= forget
            d_h = torch.bmm(d_gates, w_h)
        return d_given, torch.bmm(d_given.flatten(1, 2).mT, states.flatten(1, 2)), d_h, d_c


# -- Torch's attention under `vmap`, with dropout that is keyed by client.

MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)
MOST_KEYS = 128  # with more, torch's own kernel is better, as it stores no scores


def scaled_dot_product(
    drop: Dropout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    return _weights(drop, query, key, attn_mask, dropout_p, is_causal, scale) @ value


def multi_head(drop: Dropout, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """`multi_head_attention_forward`, whose inputs have the axes tokens, rows and features."""
    bound = MULTI_HEAD.bind(*arguments, **options)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    extras = (call.bias_k, call.static_k, call.static_v)
    if call.add_zero_attn or call.query.dim() != 3 or any(each is not None for each in extras):
        raise NotImplementedError("attention with added keys, or with no axis of rows")
    query, key, value = _projected(call)
    rows, heads = query.shape[:2]
    # As torch does, take the hint in place of the mask where nothing else is needed.
    causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask = None if causal else _additive(call.attn_mask)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (rows, heads))
    if (padding := _additive(call.key_padding_mask)) is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    dropout = call.dropout_p if call.training else 0.0
    weights = _weights(drop, query, key, mask, dropout, causal, None, not call.need_weights)
    mixed = (weights @ value).transpose(1, 2).flatten(2)
    out = quick_linear(mixed, call.out_proj_weight, call.out_proj_bias).transpose(0, 1)
    if dropout:  # a later dropout's mask follows the layout, so have torch's
        out = out.contiguous()
    if not call.need_weights:
        return out, None
    return out, weights.mean(1) if call.average_attn_weights else weights


def _projected(call: SimpleNamespace) -> list[Tensor]:
    """Queries, keys and values, each with the axes rows, heads, tokens and features."""
    inputs = [x.transpose(0, 1) for x in (call.query, call.key, call.value)]
    if call.query is call.key is call.value and not call.use_separate_proj_weight:
        parts = list(quick_linear(inputs[0], call.in_proj_weight, call.in_proj_bias).chunk(3, 2))
    else:
        separate = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
        matrices = separate if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
        biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
        parts = list(map(quick_linear, inputs, matrices, biases))
    return [part.unflatten(2, (call.num_heads, -1)).transpose(1, 2) for part in parts]


def _additive(mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, -math.inf, 0.0)


def _weights(
    drop: Dropout,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    allows_blind: bool = True,
) -> Tensor:
    """With `allows_blind`, a query whose keys are all masked gets zeros, and not NaN."""
    if key.size(-2) > MOST_KEYS:
        raise NotImplementedError(f"attention to over {MOST_KEYS} tokens")
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf, device=query.device).triu(1)
    if mask is None:
        weights = softmax(scores)
    else:
        blind = mask.isneginf().all(-1, keepdim=True) & allows_blind
        weights = softmax(scores + mask.masked_fill(blind, 0)) * ~blind
    return drop(weights, dropout) if dropout else weights


# -- Which rule takes the place of which function.


class Rules(TorchFunctionMode):
    """For one forward pass. Each client draws the masks that it would draw in the plain loop."""

    def __init__(self, seeds: list[int], rows: Tensor) -> None:
        """`rows` is any tensor that `vmap` maps."""
        super().__init__()
        self._seeds, self._rows = seeds, rows
        self._states: dict[int, Tensor] = {}  # of each client's generator
        drop = partial(self._dropout, functional.dropout)
        dropouts = (functional.dropout, functional.dropout1d, functional.dropout2d)
        self._rules: dict[Any, Callable[..., Any]] = {
            **{each: partial(self._dropout, each) for each in dropouts},
            functional.linear: quick_linear,
            functional.embedding: _embedding,
            functional.scaled_dot_product_attention: partial(scaled_dot_product, drop),
            functional.multi_head_attention_forward: partial(multi_head, drop),
            torch.lstm: partial(recurrent, lstm, drop),
            torch.gru: partial(recurrent, gru, drop),
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._rules.get(func, func)(*args, **(kwargs or {}))

    def _dropout(
        self,
        kind: Callable[..., Tensor],
        x: Tensor,
        p: float,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        if not training or not p:
            return x
        masks = for_all_clients(partial(self._masks, kind, p), x.detach(), self._rows)
        return x.mul_(masks) if inplace else x * masks

    def _masks(self, kind: Callable[..., Tensor], p: float, x: Tensor, _: Tensor) -> Tensor:
        generator = global_generator(self._rows.device)
        ones, masks, before = torch.ones_like(x[0]), [], generator.get_state()
        for client, seed in enumerate(self._seeds):
            if client in self._states:
                generator.set_state(self._states[client])
            else:
                generator.manual_seed(seed)
            masks.append(kind(ones, p))
            self._states[client] = generator.get_state()
        generator.set_state(before)
        return torch.stack(masks)


def _embedding(
    ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotImplementedError("an embedding that rescales")
    if isinstance(table, torch.nn.Parameter):  # frozen, so all share it
        return functional.embedding(ids, table)
    out = for_all_clients(_looked_up, ids, table)
    if padding_idx is None:
        return out
    return torch.where((ids == padding_idx % len(table))[..., None], out.detach(), out)


def _looked_up(ids: Tensor, tables: Tensor) -> Tensor:
    clients, length = tables.shape[:2]
    firsts = torch.arange(clients, device=ids.device).view(-1, *[1] * (ids.dim() - 1)) * length
    # An id outside its table must fail, and not reach another client's.
    places = torch.where((ids >= 0) & (ids < length), ids + firsts, -1)
    return tables.flatten(0, 1).index_select(0, places.flatten()).view(*ids.shape, -1)
