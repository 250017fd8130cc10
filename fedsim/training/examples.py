"""Gradients for each row on its own, by Opacus."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedsim.base.devices import seeded
from fedsim.base.errors import InputError, listed
from fedsim.models.network import Network
from fedsim.training.kernels import Batch, PlainKernel
from fedsim.training.trial import trial_rows


def refuse_batch_statistics(network: Network) -> None:
    from opacus.validators import ModuleValidator

    norms = (nn.modules.batchnorm._BatchNorm, nn.modules.instancenorm._InstanceNorm)
    unsafe = [
        f"{name} ({type(layer).__name__})"
        for name, layer in network.module.train().named_modules()
        if isinstance(layer, norms)
        # Opacus passes over a BatchNorm that has no parameters, though it keeps statistics too.
        and (ModuleValidator.validate(layer) or layer.track_running_stats)
    ]
    if unsafe:
        raise InputError(
            "These layers keep or share statistics of the rows, which can't be clipped: "
            f"{listed(unsafe)}. Use GroupNorm or LayerNorm in their place, as "
            "opacus.validators.ModuleValidator.fix does."
        )


class PerExample:
    """Opacus's formulas, fed by hooks of our own, so that no summed gradient is formed as well."""

    def __init__(self, network: Network, layout: torch.memory_format) -> None:
        from opacus import GradSampleModule

        self._network, self._formulas = network, GradSampleModule.GRAD_SAMPLERS
        self._module = copy.deepcopy(network.module).train().to(memory_format=layout)
        self._parameters = [p for p in self._module.parameters() if p.requires_grad]
        self._calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []
        for layer in self._module.modules():
            if any(p.requires_grad for p in layer.parameters(recurse=False)):
                layer.register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # Its place in the graph, as the output itself may yet be changed in place.
        self._calls.append((layer, inputs[0], get_gradient_edge(output)))

    def gradients(self, at: np.ndarray, x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A gradient and a loss for each row."""
        network, self._calls = self._network, []
        with torch.no_grad():
            for parameter, value in zip(
                self._parameters, network.views(network.tensor(at)).values(), strict=False
            ):
                parameter.copy_(value)
        losses = network.losses(self._module(x), y)
        calls, self._calls = self._calls, []
        output_gradients = torch.autograd.grad(losses.sum(), [edge for _, _, edge in calls])
        gradients = network.empty((len(x), network.size)).zero_()
        into = dict(zip(self._parameters, network.stack(gradients), strict=False))
        with torch.no_grad():
            for (layer, inputs, _), gradient in zip(calls, output_gradients, strict=True):
                self._add(layer, inputs.contiguous(), gradient.contiguous(), into)
        return gradients.cpu().numpy(), losses.detach().cpu().numpy()

    def _add(
        self, layer: nn.Module, inputs: Tensor, gradient: Tensor, into: dict[Any, Tensor]
    ) -> None:
        if type(layer) is nn.Linear and inputs.dim() == 2 and layer.weight in into:
            into[layer.weight].addcmul_(gradient[:, :, None], inputs[:, None])  # in one pass
            samples = {layer.bias: gradient} if layer.bias in into else {}
        else:
            samples = self._formulas[type(layer)](layer, [inputs], gradient)
        for parameter, sample in samples.items():
            into[parameter].add_(sample)


def per_example(network: Network) -> PerExample | None:
    """None unless, on a trial batch, each row's gradient is the one that it has on its own."""
    if "per_example" not in network.kernels:
        network.kernels["per_example"] = _tried(network)
    return network.kernels["per_example"]


def _tried(network: Network) -> PerExample | None:
    with seeded(0, network.device), torch.device(network.device):
        at = network.initial + 0.01 * torch.randn(network.size).cpu().numpy()
        x = trial_rows(network, 3)
        y = torch.ones(3, dtype=torch.float32 if network.schema.classes is None else torch.int64)
        alone = torch.zeros(3, network.size)
        batch = Batch(x[:, None], y[:, None], torch.ones(3, 1), [1] * 3, [1, 2, 3])
        points = network.stack(network.tensor(at).expand(3, -1))
        PlainKernel(network).add_gradients(points, batch, network.stack(alone), 1.0)
        expected = alone.cpu().numpy()
        # A `forward` that calls `view` on an image needs the ordinary layout.
        for layout in (torch.channels_last, torch.preserve_format):
            try:
                examples = PerExample(network, layout)
                first, second = (
                    examples.gradients(at, rows, y)[0]
                    for rows in (x, torch.cat([x[:1], 50 * x[1:]]))
                )
            except Exception:  # whatever Opacus can't do, batches of one row can
                continue
            errors, sizes = np.linalg.norm([first - expected, expected], axis=2)
            if np.all(errors <= 1e-3 * sizes) and np.array_equal(first[0], second[0]):
                return examples
    return None
