"""A module's first, frozen layers are run once for each row, with the plain loop's result."""

import pytest
import torch
from torch import nn

from fedsim.training import frozen_part
from tests.support import loops


class Skips(loops.Net):
    """Its head also needs the rows themselves, but only where they are large."""

    def forward(self, x):
        return self.head(self.body(x)) + (x[:, :3] - 2).relu()


class Twice(loops.Net):
    def forward(self, x):
        return self.head(self.body(x) + self.body(torch.zeros(1, 4)))


def stack():
    return nn.Sequential(*loops.Net().body, nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))


@pytest.fixture
def computed(monkeypatch):
    """How many rows each call of the frozen layers took."""
    counts, start = [], frozen_part.Features.__init__

    def watched(self, lower, *more):
        start(self, lambda x: counts.append(len(x)) or lower(x), *more)

    monkeypatch.setattr(frozen_part.Features, "__init__", watched)
    return counts


@pytest.mark.parametrize(
    ("make", "is_kept"), [(loops.Net, True), (stack, True), (Skips, False), (Twice, False)]
)
def test_the_result_is_the_plain_loops(train, computed, monkeypatch, make, is_kept):
    monkeypatch.setattr(frozen_part, "CHUNK", 200)  # several blocks
    net, data = make(), loops.problem()[1]
    next(net.children()).requires_grad_(False)
    loops.assert_ends_at(train(net, data, "rounds=3"), loops.fedavg(net, data, 3))
    assert sum(computed) == is_kept * sum(len(y) for _, y in data.values())


@pytest.mark.parametrize("words", ["", "data.transform=torch.neg"])
def test_features_that_change_are_not_kept(train, computed, words):
    net, data = loops.problem()
    net.body.requires_grad_(False)
    if not words:
        net.body.append(nn.Dropout(0.001))
    train(net, data, f"rounds=1 {words}")
    assert not computed
