"""A module's first, frozen layers are run once for each row, with the plain loop's result."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.base.errors import InputError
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


class Flips(loops.Net):
    """It augments a batch now and then, and so in no trial."""

    def forward(self, x):
        return super().forward(x.flip(1) if torch.rand(()) < 1e-6 else x)


class Wraps(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.layer, self.after = nn.Linear(4, 6), after

    def forward(self, x):
        return self.after(self, self.layer(x))


class KeepsBodyEvaluating(loops.Net):
    def train(self, mode=True):
        super().train(mode).body.eval()
        return self


BODIES = {
    "norm of the batch": (loops.Net, lambda _, x: functional.layer_norm(x, x.shape)),
    "scaled in training": (loops.Net, lambda self, x: 2 * x if self.training else x),
    "no dropout": (KeepsBodyEvaluating, lambda self, x: functional.dropout(x, 0.5, self.training)),
}


def test_nor_are_those_of_rows_that_a_branch_may_change(train, computed):
    net, data = Flips(), loops.problem()[1]
    net.body.requires_grad_(False)
    train(net, data, "rounds=1")
    assert not computed


@pytest.mark.parametrize("name", BODIES)
def test_a_frozen_body_gets_the_plain_loops_batches_and_mode(train, name):
    (kind, after), data = BODIES[name], loops.problem()[1]
    net = kind()
    net.body = Wraps(after).requires_grad_(False)
    loops.assert_ends_at(train(net, data, "rounds=2"), loops.fedavg(net, data, 2))


def test_scoring_between_rounds_changes_no_later_features(train, monkeypatch):
    inputs = frozen_part.Features.inputs

    def after_scoring(self, rows):
        self._whole.network.module.eval()
        return inputs(self, rows)

    monkeypatch.setattr(frozen_part.Features, "inputs", after_scoring)
    net, data = loops.problem()
    net.body = Wraps(BODIES["scaled in training"][1]).requires_grad_(False)
    loops.assert_ends_at(train(net, data, "rounds=1"), loops.fedavg(net, data, 1))


def test_a_train_that_returns_nothing_is_told_so(train):
    class Forgets(loops.Net):
        def train(self, mode=True):
            super().train(mode).body.eval()

    with pytest.raises(InputError, match="must end with `return self`"):
        train(Forgets(), loops.problem()[1])
