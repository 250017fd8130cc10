"""Copies of the module at other parameters, for a term of the loss to compare with."""

import copy

import numpy as np
import torch
from torch import nn

from fedsim.models.network import Network

MOST_KEPT = 4


class FrozenCopies:
    def __init__(self, network: Network) -> None:
        network.load(network.tensor(network.initial))  # which drops what a `forward` left in it
        self._network = network
        self._template = copy.deepcopy(network.module).requires_grad_(False)
        self._kept: list[tuple[np.ndarray, nn.Module]] = []  # the latest first

    def at(self, parameters: np.ndarray) -> nn.Module:
        for place, (vector, module) in enumerate(self._kept):
            if np.array_equal(vector, parameters):
                self._kept.insert(0, self._kept.pop(place))
                return module
        module = copy.deepcopy(self._template)
        module.load_state_dict(self._network.views(torch.tensor(parameters)), strict=False)
        self._kept = [(parameters.copy(), module.eval()), *self._kept[: MOST_KEPT - 1]]
        return module
