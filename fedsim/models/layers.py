"""Batched twins of common layers: one call computes the layer for many clients' parameters.

Activations keep their ordinary shape, with the clients' rows end to end along the first axis.
So every operation that treats rows one by one, in anybody's `forward`, runs unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Step:
    """What the twins share during one forward and backward pass."""

    parameters: Tensor  # (clients, model size)
    real_rows: list[int]  # how many of each client's rows are not padding
    seeds: list[int]
    # Parameters whose gradients autograd will give, each with its place in the vector.
    leaves: list[tuple[slice, Tensor]] = field(default_factory=list)
    # Gradients left as a product aᵀb, so that one kernel can form them and take the step.
    products: list[tuple[slice, Tensor, Tensor]] = field(default_factory=list)
    generators: list[torch.Generator] = field(default_factory=list)


@dataclass
class Context:
    places: dict[int, slice]  # by the id of the original parameter
    channels_last: bool
    step: Step = field(init=False)


class Twin(nn.Module):
    def __init__(self, layer: Any, context: Context) -> None:
        super().__init__()
        self.layer, self.context = layer, context

    def __getattr__(self, name: str) -> Any:
        """Settings such as `in_features` stay readable."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    @property
    def clients(self) -> int:
        return len(self.context.step.parameters)

    def batched(self, parameter: Tensor) -> Tensor:
        place = self.context.places[id(parameter)]
        return self.context.step.parameters[:, place].view(self.clients, *parameter.shape)

    def leaf(self, parameter: Tensor) -> Tensor:
        leaf = self.batched(parameter).detach().requires_grad_()
        self.context.step.leaves.append((self.context.places[id(parameter)], leaf))
        return leaf


class _Product(torch.autograd.Function):
    """x Wᵀ for each client. The backward pass hands over the factors of W's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, keep: Callable[..., None], _: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.keep = keep
        return torch.bmm(x, weight.mT)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None, Tensor]:
        x, weight = ctx.saved_tensors
        ctx.keep(gradients[0], x)
        to_x = torch.bmm(gradients[0], weight) if ctx.needs_input_grad[0] else None
        return to_x, None, None, x.new_empty(0)


class LinearTwin(Twin):
    def forward(self, x: Tensor) -> Tensor:
        layer, step = self.layer, self.context.step
        place = self.context.places[id(layer.weight)]
        # Asking for this empty leaf's gradient makes autograd visit the product.
        anchor = x.new_empty(0, requires_grad=True)
        step.leaves.append((slice(0, 0), anchor))
        out = _Product.apply(
            x.reshape(self.clients, x.shape[:-1].numel() // self.clients, layer.in_features),
            self.batched(layer.weight),
            lambda gradient, inputs: step.products.append((place, gradient, inputs)),
            anchor,
        )
        if layer.bias is not None:
            out = out + self.leaf(layer.bias)[:, None]
        return out.view(*x.shape[:-1], -1)


class ConvTwin(Twin):
    """One grouped convolution, with a group for each client, in channels-last layout."""

    def forward(self, x: Tensor) -> Tensor:
        layer, clients = self.layer, self.clients
        if layer.padding_mode != "zeros":
            raise NotImplementedError(layer.padding_mode)
        side_by_side = x.unflatten(0, (clients, -1)).movedim((0, 2), (-2, -1)).contiguous()
        convolve = functional.conv2d if isinstance(layer, nn.Conv2d) else functional.conv1d
        out = convolve(
            side_by_side.flatten(-2).movedim(-1, 1),
            self.leaf(layer.weight).flatten(0, 1),
            None if layer.bias is None else self.leaf(layer.bias).flatten(),
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups * clients,
        )
        out = out.movedim(1, -1).unflatten(-1, (clients, -1)).movedim(-2, 0)
        out = out.flatten(0, 1).movedim(-1, 1)
        return out if self.context.channels_last else out.contiguous()


class NormTwin(Twin):
    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if isinstance(layer, nn.GroupNorm):
            x = functional.group_norm(x, layer.num_groups, eps=layer.eps)
            shape = (self.clients, 1, -1, *[1] * (x.dim() - 2))
        else:
            x = functional.layer_norm(x, layer.normalized_shape, eps=layer.eps)
            shape = (self.clients, *[1] * (x.dim() - layer.weight.dim()), *layer.weight.shape)
        out = x.unflatten(0, (self.clients, -1)) * self.leaf(layer.weight).view(shape)
        if layer.bias is not None:
            out = out + self.leaf(layer.bias).view(shape)
        return out.flatten(0, 1)


class DropoutTwin(Twin):
    """Each client's mask comes from its own generator, whoever else is in the batch."""

    def forward(self, x: Tensor) -> Tensor:
        layer, step = self.layer, self.context.step
        if not layer.training or layer.p == 0:
            return x
        if not step.generators:
            step.generators = [torch.Generator(x.device).manual_seed(seed) for seed in step.seeds]
        shape = x.shape if isinstance(layer, nn.Dropout) else (*x.shape[:2], 1, 1)
        masks = x.new_zeros(shape).unflatten(0, (self.clients, -1))
        for mask, rows, generator in zip(masks, step.real_rows, step.generators, strict=True):
            mask[:rows].bernoulli_(1 - layer.p, generator=generator)
        return x * (masks.flatten(0, 1) / max(1 - layer.p, 1e-30))


TWINS: dict[type, type[Twin]] = {
    nn.Linear: LinearTwin,
    nn.Conv1d: ConvTwin,
    nn.Conv2d: ConvTwin,
    nn.GroupNorm: NormTwin,
    nn.LayerNorm: NormTwin,
    nn.Dropout: DropoutTwin,
    nn.Dropout2d: DropoutTwin,
}
