"""Batched forms of common layers: one call computes the layer for many clients' parameters.

Activations keep their ordinary shape, with the clients' rows end to end along the first axis.
So every operation that treats rows one by one, in anybody's `forward`, runs unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH_NORM = nn.modules.batchnorm._BatchNorm
LARGE_PRODUCT = 2**22  # multiplications


@dataclass
class Step:
    """What the batched layers share during one forward and backward pass."""

    parameters: list[Tensor]  # in the order of the model's layout, with clients first
    width: int  # the rows of each client
    real_rows: list[int]  # how many of each client's rows are not padding
    seeds: list[int]
    # Parameters whose gradients autograd will give, each with its place in that list.
    leaves: list[tuple[int | None, Tensor]] = field(default_factory=list)
    # Gradients left as a product aᵀb, so that one kernel can form them and take the step.
    products: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    generators: list[torch.Generator] = field(default_factory=list)


@dataclass
class Context:
    places: dict[int, int]  # by the id of the original parameter
    channels_last: bool
    step: Step = field(init=False)


class BatchedLayer(nn.Module):
    def __init__(self, layer: Any, context: Context) -> None:
        super().__init__()
        self.layer, self.context = layer, context
        vars(self)["layer"] = layer  # a submodule too, but found without __getattr__, which is slow

    def __getattr__(self, name: str) -> Any:
        """Settings such as `in_features` stay readable."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    @property
    def clients(self) -> int:
        return len(self.context.step.real_rows)

    def batched(self, parameter: Tensor) -> Tensor:
        return self.context.step.parameters[self.context.places[id(parameter)]]

    def leaf(self, parameter: Tensor) -> Tensor:
        leaf = self.batched(parameter).detach().requires_grad_()
        self.context.step.leaves.append((self.context.places[id(parameter)], leaf))
        return leaf


def times(x: Tensor, matrices: Tensor) -> Tensor:
    """One large product if the clients share their matrix."""
    if matrices.stride(0) and len(matrices) > 1:
        return torch.bmm(x, matrices)
    is_large = x.numel() * matrices.shape[2] >= LARGE_PRODUCT
    if is_large and x.is_cpu and matrices.stride(1) == 1 and torch.backends.mkldnn.is_available():
        # On AMD's cores, oneDNN is twice as fast as the MKL behind `mm`.
        return torch.ops.mkldnn._linear_pointwise(x, matrices[0].T, None, "none", [], "")
    out = x.new_empty(*x.shape[:2], matrices.shape[2])  # no view, which autograd would object to
    torch.mm(x.flatten(0, 1), matrices[0], out=out.flatten(0, 1))
    return out


class _Affine(torch.autograd.Function):
    """x Wᵀ + b for each client. The backward pass hands over the factors of W's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, keep: Callable) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.keep = keep
        return times(x, weight.mT).add_(bias[:, None])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor, None]:
        (x, weight), (gradient,) = ctx.saved_tensors, gradients
        ctx.keep(gradient, x)
        of_input = times(gradient, weight) if ctx.needs_input_grad[0] else None
        return of_input, None, gradient.sum(1), None


class BatchedLinear(BatchedLayer):
    def forward(self, x: Tensor) -> Tensor:
        layer, step, clients = self.layer, self.context.step, self.clients
        place = self.context.places[id(layer.weight)]
        if layer.bias is None:  # asking for a bias's gradient is what makes autograd come by
            bias = x.new_zeros(clients, layer.out_features, requires_grad=True)
            step.leaves.append((None, bias))
        else:
            bias = self.leaf(layer.bias)
        out = _Affine.apply(
            x.reshape(clients, x.shape[:-1].numel() // clients, layer.in_features),
            step.parameters[place],
            bias,
            lambda gradient, inputs: step.products.append((place, gradient, inputs)),
        )
        return out.view(*x.shape[:-1], -1)


class BatchedConv(BatchedLayer):
    """One grouped convolution, with the clients' channels side by side, in channels-last layout."""

    def forward(self, x: Tensor) -> Tensor:
        return self.end_to_end(self.convolve(self.side_by_side(x)))

    def side_by_side(self, x: Tensor) -> Tensor:
        x = x.unflatten(0, (self.clients, -1)).movedim((0, 2), (-2, -1)).contiguous()
        return x.flatten(-2).movedim(-1, 1)

    def convolve(self, x: Tensor) -> Tensor:
        layer = self.layer
        convolve = functional.conv2d if isinstance(layer, nn.Conv2d) else functional.conv1d
        return convolve(
            x,
            self.leaf(layer.weight).flatten(0, 1),
            None if layer.bias is None else self.leaf(layer.bias).flatten(),
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups * self.clients,
        )

    def end_to_end(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1).unflatten(-1, (self.clients, -1)).movedim(-2, 0)
        x = x.flatten(0, 1).movedim(-1, 1)
        return x if self.context.channels_last else x.contiguous()


class BatchedSequential(nn.Sequential):
    """After a convolution, the clients stay side by side for as long as the layers allow it."""

    def forward(self, x: Tensor) -> Tensor:
        latest: BatchedConv | None = None
        for layer in self:
            if isinstance(layer, BatchedConv):
                x, latest = layer.convolve(x if latest else layer.side_by_side(x)), layer
                continue
            if latest and type(layer) not in BY_CHANNEL:
                x, latest = latest.end_to_end(x), None
            x = layer(x)
        return latest.end_to_end(x) if latest else x


class BatchedNorm(BatchedLayer):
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


class BatchedEmbedding(BatchedLayer):
    def forward(self, ids: Tensor) -> Tensor:
        layer, tables = self.layer, self.leaf(self.layer.weight)
        ids = ids.reshape(self.clients, -1, *ids.shape[1:])
        if ids.numel() and not 0 <= ids.min() <= ids.max() < layer.num_embeddings:
            raise IndexError("An id is outside the embedding.")  # not in another client's table
        firsts = torch.arange(self.clients, device=ids.device) * layer.num_embeddings
        out = functional.embedding(
            ids + firsts.view(-1, *[1] * (ids.dim() - 1)), tables.flatten(0, 1)
        )
        if layer.padding_idx is not None:
            out = torch.where((ids == layer.padding_idx)[..., None], out.detach(), out)
        return out.flatten(0, 1)


class BatchedDropout(BatchedLayer):
    """Each client's mask comes from its own generator, whoever else is in the batch."""

    def forward(self, x: Tensor) -> Tensor:
        layer, step = self.layer, self.context.step
        if len(x) != self.clients * step.width:  # also at p = 0, so that the trial sees it
            raise NotImplementedError("dropout whose first axis is not the rows")
        if not layer.training or not (layer.p or layer.inplace):
            return x
        if not step.generators:
            step.generators = [torch.Generator(x.device).manual_seed(seed) for seed in step.seeds]
        shape = x.shape if isinstance(layer, nn.Dropout) else (*x.shape[:2], *[1] * (x.dim() - 2))
        masks = x.new_zeros(shape).unflatten(0, (self.clients, -1))
        for mask, rows, generator in zip(masks, step.real_rows, step.generators, strict=True):
            mask[:rows].bernoulli_(1 - layer.p, generator=generator)
        masks = masks.flatten(0, 1) / max(1 - layer.p, 1e-30)
        return x.mul_(masks) if layer.inplace else x * masks


BATCHED_LAYERS: dict[type, type[BatchedLayer]] = {
    nn.Linear: BatchedLinear,
    nn.Embedding: BatchedEmbedding,
    nn.Conv1d: BatchedConv,
    nn.Conv2d: BatchedConv,
    nn.GroupNorm: BatchedNorm,
    nn.LayerNorm: BatchedNorm,
    nn.Dropout: BatchedDropout,
    nn.Dropout2d: BatchedDropout,
}
# Layers that treat each channel on its own.
BY_CHANNEL = {
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
}


def has_batched_form(layer: Any) -> bool:
    """A layer that has nothing to train needs none."""
    trains = [p.requires_grad for p in layer.parameters(recurse=False)]
    if not any(trains):
        return not isinstance(layer, BATCH_NORM)
    if type(layer) is nn.Embedding:
        return not (layer.max_norm or layer.scale_grad_by_freq)
    padded_with_zeros = getattr(layer, "padding_mode", "zeros") == "zeros"
    return all(trains) and type(layer) in BATCHED_LAYERS and padded_with_zeros
