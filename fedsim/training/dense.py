"""Backpropagation by hand through a plain stack of linear layers and activations.

With few rows, autograd and the modules' calls cost more than the arithmetic.
"""

from collections.abc import Callable, Iterator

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
        self._kinds = [type(layer) for layer in layers]
        # Then the stack is each linear layer's weight and bias, in turn.
        own = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        whole = len(own) == len(set(own)) == 2 * self._kinds.count(nn.Linear) == len(network.layout)
        if (
            not whole
            or network.objective.own_loss
            or network.schema.task.shape
            or self._kinds[0] is not nn.Linear
            or {*self._kinds} - {nn.Linear, *ACTIVATIONS}
        ):
            raise NotImplementedError("not a plain stack")

    def add_gradients(self, at: Stack, batch: Batch, into: Stack, factor: float) -> Tensor:
        values, place = [batch.x.flatten(2)], 0
        for kind in self._kinds:
            if kind is nn.Linear:
                values.append(times(values[-1], at[place].mT).add_(at[place + 1].unsqueeze(1)))
                place += 2
            else:
                values.append(ACTIVATIONS[kind][0](values[-1]))
        losses, gradient = self._losses_and_slopes(values[-1], batch.y)
        gradient *= batch.weights.unsqueeze(2)
        for kind in reversed(self._kinds):
            out = values.pop()
            if kind is nn.Linear:
                place -= 2
                before = (
                    times(gradient, at[place]) if place else gradient
                )  # first, as `into` may be `at`
                add_product(into[place], gradient, values[-1], factor)
                into[place + 1].add_(gradient.sum(1), alpha=factor)
                gradient = before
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


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in module:
            yield from _layers(child)
    else:
        yield module
