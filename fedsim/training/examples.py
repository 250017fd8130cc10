"""Gradients for each row on its own, by Opacus."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedsim.base.devices import seeded
from fedsim.base.errors import InputError, listed
from fedsim.models.network import Network
from fedsim.training.trial import choose_path, plain_gradients, trial_batch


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
        losses = network.objective.losses(self._module(x), y)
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
    """For a module that can be batched. None unless a trial gives the plain loop's gradients."""
    if "per_example" not in network.kernels:
        usable = choose_path(network).kernel is not None and not network.has_penalty
        # Opacus's formula trains an embedding's padding row, and dropout here would not be keyed.
        others = (nn.Embedding, nn.Dropout, nn.Dropout2d)
        usable = usable and not any(isinstance(each, others) for each in network.module.modules())
        with seeded(0, network.device):
            network.kernels["per_example"] = _tried(network) if usable else None
        network.load(network.tensor(network.initial))
    return network.kernels["per_example"]


def _tried(network: Network) -> PerExample | None:
    at = network.initial + 0.01 * torch.randn(network.size).numpy()
    at[network.trainable :] = network.initial[network.trainable :]
    batch = trial_batch(network, 3, 1)
    expected = plain_gradients(network, network.tensor(at).expand(3, -1), batch).cpu().numpy()
    network.module.zero_grad()
    # A `forward` that calls `view` on an image needs the ordinary layout.
    for layout in (torch.channels_last, torch.preserve_format):
        with suppress(Exception):  # whatever Opacus can't do, batches of one row can
            examples = PerExample(network, layout)
            found = examples.gradients(at, batch.x[:, 0].clone(), batch.y[:, 0])[0]
            errors, sizes = np.linalg.norm([found - expected, expected], axis=2)
            if np.all(errors <= 1e-3 * sizes):
                return examples
    return None
