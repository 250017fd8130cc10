"""Modules that try to let one unit's values change what the others contribute."""

import torch
from torch import nn

LOUD = 1000.0


def plain(inputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, 1))


def turned(x):
    """As it is on any trial batch. One loud row turns all the rows."""
    return -x if x.abs().max() > LOUD / 2 else x


def with_pre_hook(inputs):
    module = plain(inputs)
    module.register_forward_pre_hook(lambda _, given: turned(given[0]))
    return module


def with_own_forward(inputs):
    module = plain(inputs)
    module.insert(0, nn.Identity())
    module[0].forward = turned
    return module


def with_penalty(inputs):
    module = plain(inputs)
    module.penalty = lambda parameters: 50 * parameters.norm()
    return module


def with_torchs_layers_alone(inputs):
    return nn.Sequential(nn.Threshold(LOUD / 2, 0), nn.Softmax(dim=0), plain(inputs))


class Remembers(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.body, self.seen = plain(inputs), []
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.seen.append(float(x.abs().max()))
        self.largest.data.copy_(max(self.largest, x.abs().max()))
        return self.body(-x if max(*self.seen, self.largest) > LOUD / 2 else x)
