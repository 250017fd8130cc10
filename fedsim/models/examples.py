"""Gradients for each row on its own, by Opacus."""

import copy
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import InputError, listed
from fedsim.models.network import Network, seeded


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
    def __init__(self, network: Network) -> None:
        from opacus import GradSampleModule

        self._network = network
        module = copy.deepcopy(network.module).train()
        for layer in module.modules():
            if getattr(layer, "inplace", False):
                vars(layer)["inplace"] = False  # Opacus's hooks can't follow a change in place
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._module = GradSampleModule(module, loss_reduction="sum")

    def gradients(self, at: np.ndarray, x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A gradient and a loss for each row."""
        network = self._network
        with torch.no_grad():
            for name, value in network.views(network.tensor(at)).items():
                if name in self._parameters:
                    self._parameters[name].copy_(value)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            losses = network.losses(self._module(x), y)
            losses.sum().backward()
        pieces = [p.grad_sample.reshape(len(x), -1) for p in self._parameters.values()]  # type: ignore[attr-defined]
        gradients = torch.cat([*pieces, x.new_zeros(len(x), network.size - network.trainable)], 1)
        self._module.zero_grad(set_to_none=True)
        return gradients.cpu().numpy(), losses.detach().cpu().numpy()


def per_example(network: Network) -> PerExample | None:
    """None unless a row's gradient depends on that row alone: not on the others, nor on chance."""
    with seeded(0, network.device), torch.device(network.device):
        at = network.initial + 0.01 * torch.randn(network.size).cpu().numpy()
        first, second = torch.rand(2, 3, *network.schema.shape)
        second = torch.cat([first[:1], 50 * second[1:]])
        y = torch.ones(3, dtype=torch.float32 if network.schema.classes is None else torch.int64)
        try:
            examples = PerExample(network)
            one, other = (examples.gradients(at, x, y)[0][0] for x in (first, second))
        except Exception:  # whatever Opacus can't do, batches of one row can
            return None
    return examples if np.array_equal(one, other) else None
