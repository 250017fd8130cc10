"""Torch's recurrent layers under `vmap`, which has no rule for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.training.lifting import for_all_clients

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
