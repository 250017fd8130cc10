"""Modules that tests name in `model._target_`."""

import torch
from torch import nn


class Tutorial(nn.Module):
    """As people write them: `view`, functional calls, in-place ReLU, a layer used twice."""

    def __init__(self, outputs):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2)
        self.norm = nn.GroupNorm(2, 4)
        self.first, self.again = nn.Linear(64, 6, bias=False), nn.Linear(6, 6)
        self.rest = nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, outputs))

    def forward(self, x):
        x = nn.functional.avg_pool2d(self.norm(self.conv(x)), 2).view(-1, self.first.in_features)
        return self.rest(self.again(self.again(self.first(x).relu_()).tanh()))


class MixesRows(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.layer((x - x.mean(0) / 2).flatten(1))


class UsesWeightDirectly(MixesRows):
    def forward(self, x):
        return self.layer(x.flatten(1)) + self.layer.weight.square().sum(1)


def frozen_start(inputs, outputs):
    first = nn.Linear(inputs, 5).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), first, nn.Linear(5, outputs))


def plain_stack(inputs, outputs):
    inner = nn.Sequential(
        nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 4), nn.Sigmoid()
    )
    first = [nn.Flatten(), nn.Linear(inputs, 7), nn.ReLU(inplace=True)]
    return nn.Sequential(*first, inner, nn.Linear(4, outputs))


def stack_with_a_layer_twice(inputs, outputs):
    twice = nn.Linear(4, 4)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 4), twice, twice, nn.Linear(4, outputs))


def stack_with_a_tied_weight(inputs, outputs):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 4), first, second, nn.Linear(4, outputs))


def stack_with_a_hook(inputs, outputs):
    """No trial would see what the hook does."""
    module = plain_stack(inputs, outputs)
    module[2].register_forward_hook(lambda layer, inputs, output: output.clamp(max=1e6))
    return module


def sequence(outputs):
    return nn.Sequential(
        nn.Flatten(1, 2), nn.Conv1d(32, 3, 4), nn.Flatten(), nn.LazyLinear(outputs)
    )


def stacked(outputs):
    """Its clients go side by side and back more than once."""
    first = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2), nn.Softmax(dim=1)]
    second = nn.Sequential(nn.Conv2d(4, 3, 3), nn.AvgPool2d(2))
    return nn.Sequential(*first, second, nn.Flatten(), nn.Linear(75, outputs))


def over_tokens(outputs):
    """Its dropout sees each row as several."""
    tokens = [nn.Flatten(), nn.Unflatten(1, (4, 128)), nn.Flatten(0, 1), nn.Linear(128, 2)]
    rows = [nn.Dropout(1e-12), nn.Unflatten(0, (-1, 4)), nn.Flatten(), nn.Linear(8, outputs)]
    return nn.Sequential(*tokens, *rows)


class MixesLargeRows(MixesRows):
    """On ordinary rows it mixes nothing, so no trial would notice."""

    def forward(self, x):
        return self.layer(x.flatten(1) / (x.abs().max() / 1e4).clamp(min=1))


def with_dropout(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Dropout(0.5), nn.Linear(16, outputs))


def with_batch_norm(inputs, outputs):
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))


class Fragile(MixesRows):
    """Gives NaN for the rows of one far-off client."""

    def forward(self, x):
        return self.layer(x) * (5 - x[:, :1]).sqrt()


class Inert(torch.nn.Module):
    """Its gradient is zero, so all that moves it is noise."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(40_000))

    def forward(self, x):
        return x[:, :1] * self.weight.sum() * 0
