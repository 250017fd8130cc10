"""Gradients for each row on its own, in factors where that is cheaper."""

import copy
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedsim.base.devices import CPU, seeded
from fedsim.base.errors import InputError, listed
from fedsim.models.network import Network
from fedsim.training.factored import Block, Factored, Formed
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
    """Hooks keep each layer's inputs, and autograd goes only as far as the layers' outputs."""

    numbers_per_row = 0  # of memory, as its trial found

    def __init__(self, network: Network, layout: torch.memory_format) -> None:
        self._network, self._layout = network, layout
        self.module = copy.deepcopy(network.module).train().to(memory_format=layout)
        self._parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []
        for layer in self.module.modules():
            if any(p.requires_grad for p in layer.parameters(recurse=False)):
                layer.register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # Its place in the graph, as the output itself may yet be changed in place.
        self._calls.append((layer, inputs[0].detach(), get_gradient_edge(output)))

    def gradients(self, at: np.ndarray, x: Tensor, y: Tensor) -> tuple[Factored, np.ndarray]:
        """A gradient and a loss for each row."""
        from fedsim.training.row_formulas import joined, layer_blocks  # Opacus is slow to import

        network, self._calls = self._network, []
        values = network.views(network.shared(at)).values()
        for parameter, value in zip(self._parameters, values, strict=False):
            parameter.data = value.to(memory_format=self._layout) if value.dim() == 4 else value
        losses = network.objective.losses(self.module(x), y)
        calls, self._calls = self._calls, []
        output_gradients = torch.autograd.grad(losses.sum(), [edge for _, _, edge in calls])
        uses: dict[Tensor, list[Block]] = defaultdict(list)
        with torch.no_grad():
            for (layer, inputs, _), gradient in zip(calls, output_gradients, strict=True):
                for weight, block in layer_blocks(layer, inputs, gradient, len(x)):
                    uses[weight].append(block)
            blocks = [
                joined(uses[p]) if p in uses else Formed(p.new_zeros(1).expand(len(x), p.numel()))
                for p in self._parameters
            ]
        return Factored(blocks), losses.detach().cpu().numpy()


def per_example(network: Network) -> PerExample | None:
    """For a module that can be batched. None unless a trial gives the plain loop's gradients."""
    if "per_example" not in network.kernels:
        usable = network.has_known_encoder or choose_path(network).keeps_rows_apart
        lacks = network.has_penalty or any(map(_has_no_formula, network.module.modules()))
        with network.on_cpu(), seeded(0, CPU):
            found = _tried(network) if usable and not lacks else None
        network.kernels["per_example"] = found
        if found is not None:
            found.module.to(network.device)
    return network.kernels["per_example"]


def _has_no_formula(layer: nn.Module) -> bool:
    """What a trial could miss. Dropout here would not be keyed."""
    if isinstance(layer, nn.Embedding):
        return bool(type(layer) is not nn.Embedding or layer.max_norm or layer.scale_grad_by_freq)
    return isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0


def _tried(network: Network) -> PerExample | None:
    at = network.initial + 0.01 * torch.randn(network.size).numpy()
    at[network.trainable :] = network.initial[network.trainable :]
    batch = trial_batch(network, 3, 1)
    expected = plain_gradients(network, network.tensor(at).expand(3, -1), batch).cpu().numpy()
    expected, buffer_changes = np.split(expected, [network.trainable], axis=1)
    network.module.zero_grad()
    if buffer_changes.any():
        return None
    # A `forward` that calls `view` on an image needs the ordinary layout.
    for layout in (torch.channels_last, torch.preserve_format):
        with suppress(Exception):  # whatever the formulas can't do, batches of one row can
            examples = PerExample(network, layout)
            found = examples.gradients(at, batch.x[:, 0].clone(), batch.y[:, 0])[0]
            errors, sizes = np.linalg.norm([np.asarray(found) - expected, expected], axis=2)
            if np.all(errors <= 1e-3 * sizes):
                examples.numbers_per_row = found.numbers_per_row + network.numbers_per_row
                return examples
    return None
