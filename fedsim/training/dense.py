"""Backpropagation by hand through a plain stack of linear layers, BatchNorm and activations.

With few rows, autograd and the modules' calls cost more than the arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.models.network import Network, Stack
from fedsim.training.feed import Batch
from fedsim.training.kernels import Kernel, add_product
from fedsim.training.layers import times

aten = torch.ops.aten
# Each function, and how it passes a gradient back, given its output.
ACTIVATIONS: dict[type, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    nn.ReLU: (torch.relu, lambda gradient, out: aten.threshold_backward.default(gradient, out, 0)),
    nn.Tanh: (torch.tanh, aten.tanh_backward.default),
    nn.Sigmoid: (torch.sigmoid, aten.sigmoid_backward.default),
}


class DenseKernel(Kernel):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        layers = list(_layers(network.module))
        if type(layers[0]) is nn.Flatten:
            layers.pop(0)
        self._layers, self._kinds = layers, [type(layer) for layer in layers]
        # Then the stack is each layer's weight and bias in turn, and last the running statistics.
        own = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        norms = [layer for layer in layers if type(layer) is nn.BatchNorm1d]
        whole = len(own) == len(set(own)) == 2 * (self._kinds.count(nn.Linear) + len(norms))
        if (
            not whole
            or len(network.layout) != len(own) + 2 * len(norms)
            or network.objective.own_loss
            or network.schema.task.shape
            or self._kinds[0] not in (nn.Linear, nn.BatchNorm1d)
            or {*self._kinds} - {nn.Linear, nn.BatchNorm1d, *ACTIVATIONS}
        ):
            raise NotImplementedError("not a plain stack")
        self.keeps_rows_apart = not norms

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        values, place = [batch.x.flatten(2)], 0
        norms: list[_Normalised] = []
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if kind is nn.Linear:
                values.append(times(values[-1], at[place].mT).add_(at[place + 1].unsqueeze(1)))
                place += 2
            elif kind is nn.BatchNorm1d:
                first = self.network.trainable_tensors + 2 * len(norms)
                norms.append(norm := _Normalised(layer, values[-1], batch.weights))
                norm.track(at[first : first + 2], into[first : first + 2])
                values.append(at[place + 1][:, None].addcmul(norm.x, at[place][:, None]))
                place += 2
            else:
                values.append(ACTIVATIONS[kind][0](values[-1]))
        losses, gradient = self._losses_and_slopes(values[-1], batch.y)
        gradient *= batch.weights.unsqueeze(2)
        for kind in reversed(self._kinds):
            out = values.pop()
            if kind is nn.Linear:
                place -= 2
                # This comes first, as `into` may be `at`.
                before = times(gradient, at[place]) if place else gradient
                add_product(into[place], gradient, values[-1], factor)
                into[place + 1].add_(gradient.sum(1), alpha=factor)
                gradient = before
            elif kind is nn.BatchNorm1d:
                place -= 2
                gradient, *slopes = norms.pop().backward(gradient, at[place])
                for tensor, slope in zip(into[place : place + 2], slopes, strict=True):
                    tensor.add_(slope, alpha=factor)
            else:
                gradient = ACTIVATIONS[kind][1](gradient, out)
        return torch.linalg.vecdot(losses, batch.weights)

    def _losses_and_slopes(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """As `Objective.losses`, with their gradients in the outputs."""
        if outputs.shape[2] > 1:
            # Classes go along the middle axis, where a softmax over a few is several times faster.
            logs, labels = outputs.mT.contiguous().log_softmax(1), y.unsqueeze(1)
            losses = logs.gather(1, labels).neg_().squeeze(1)
            slopes = logs.exp_().scatter_add_(1, labels, logs.new_full(labels.shape, -1))
            return losses, slopes.mT
        losses = self.network.objective.losses(outputs.flatten(0, 1), y.flatten()).view_as(y)
        means = outputs if self.network.schema.classes is None else outputs.sigmoid()
        return losses, means - y.unsqueeze(2)


class _Normalised:
    """A BatchNorm's input, standardised by the mean and variance of each client's real rows."""

    def __init__(self, layer: Any, x: Tensor, weights: Tensor) -> None:
        real = (weights > 0).unsqueeze(2).to(x.dtype)
        self._momentum, self._rows = layer.momentum, real.sum(1, keepdim=True)
        self._shares = real / self._rows
        self._mean = self._shares.mT @ x
        x = (x - self._mean).mul_(real)
        self._variance = self._shares.mT @ x.square()
        self._scale = (self._variance + layer.eps).rsqrt_()
        self.x = x.mul_(self._scale)

    def track(self, at: Stack, into: Stack) -> None:
        """Adds the changes of the running mean and variance."""
        unbiased = self._variance * (self._rows / (self._rows - 1))
        for new, old, tensor in zip((self._mean, unbiased), at, into, strict=True):
            tensor.add_(new[:, 0] - old, alpha=self._momentum)

    def backward(self, gradient: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the input, the weight and the bias."""
        of_weight, of_bias = (gradient * self.x).sum(1), gradient.sum(1)
        common = of_bias[:, None].addcmul(self.x, of_weight[:, None])
        of_input = gradient.addcmul(common, self._shares, value=-1)
        return of_input.mul_(self._scale * weight[:, None]), of_weight, of_bias


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _layers(child)
    else:
        yield module
