"""A module's first, frozen layers give a row the same features every time, so those are kept."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.devices import CPU, seeded
from fedsim.data.rows import CHUNK, Rows
from fedsim.models import probing
from fedsim.models.network import Network
from fedsim.training import trial
from fedsim.training.plain import Feed
from fedsim.training.tracing import ROWS, Watch

MOST_KEPT = 2**29  # numbers on a node, which is 2 GiB


class Features(Feed):
    """It feeds the `upper` layers. Rows are computed in fixed blocks, so a resume rounds alike."""

    def __init__(self, lower: nn.Module, upper: Network, whole: Feed, rows: Rows) -> None:
        super().__init__(upper, rows, None, upper.empty((len(rows.y), *upper.inputs.shape)))
        self._lower, self._whole = lower, whole
        self._block = max(1, CHUNK // whole.network.numbers_per_row)
        self._is_known = np.zeros(len(rows.y) // self._block + 1, bool)

    def inputs(self, rows: np.ndarray) -> Tensor:
        blocks = np.unique(rows // self._block)
        for first in blocks[~self._is_known[blocks]] * self._block:
            block = np.arange(first, min(first + self._block, len(self.y)))
            with torch.no_grad():
                self.x[first : first + len(block)] = self._lower(self._whole.inputs(block))
        self._is_known[blocks] = True
        return super().inputs(rows)


def past_frozen_part(whole: Feed, rows: Rows) -> Feed:
    """The features and the layers that take them, or else `whole` as it is."""
    network = whole.network
    if whole.transform is not None or all(p.requires_grad for p in network.module.parameters()):
        return whole
    if "halves" not in network.kernels:
        with network.on_cpu(), seeded(0, CPU):
            network.kernels["halves"] = _halves(network)
        if halves := network.kernels["halves"]:
            halves[0].to(network.device)
            halves[1].move(network.device)
    if network.kernels["halves"] is None:
        return whole
    lower, upper = network.kernels["halves"]
    fits = len(rows.y) * np.prod(upper.inputs.shape) <= MOST_KEPT
    return Features(lower, upper, whole, rows) if fits else whole


def _halves(network: Network) -> tuple[nn.Module, Network] | None:
    if any(trial.obstacles(network)) or network.objective.own_loss:
        return None
    batch = trial.trial_batch(network, 1, ROWS)
    with suppress(Exception):  # whatever the reason, the whole module can run
        module: Any = network.module.train()
        lower, upper = module.halves() if network.has_known_encoder else _split(network)
        with torch.no_grad():
            features = lower(batch.x[0].clone())
            if not torch.equal(features, lower(batch.x[0].clone())):
                return None
        inputs = probing.Inputs(tuple(features.shape[1:]), torch.float32, 0)
        rest, point = network.with_module(upper, inputs), trial.trial_points(network, 1)
        expected = trial.plain_gradients(network, point, batch)
        found = trial.plain_gradients(rest, point, replace(batch, x=features[None]))
        if features.dtype == torch.float32 and trial.agree(network, found, expected):
            return lower, rest
    return None


def _split(network: Network) -> tuple[nn.Module, nn.Module]:
    """The frozen layers that take the rows one after another, and the module without them."""
    module, samples = network.module, trial.trial_inputs(network)
    watch = Watch(module.train(), samples[0].clone())
    layers = list(watch.first_frozen_layers())
    # A copy with the same weights stays in the mode that it trains in, while the module is scored.
    lower = copy.deepcopy(nn.Sequential(*layers), {id(p): p for p in module.parameters()})
    is_random = any(isinstance(m, nn.modules.dropout._DropoutNd) and m.p for m in lower.modules())
    is_unsafe = is_random or watch.reads_values
    if is_unsafe or not list(lower.parameters()) or trial.mixes_rows(lower, samples):
        raise NotImplementedError("no frozen layers that are known to treat each row alike")
    return lower, copy.deepcopy(module, {id(layer): nn.Identity() for layer in layers})
