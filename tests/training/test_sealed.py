"""A release batches a user's module only if a record of its code is known to keep rows apart."""

import copy

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import fedsim
from fedsim.models import sealing
from fedsim.privacy.mechanism import Mechanism
from fedsim.training import tracing
from tests.support import loops

RELEASE = "data.test_fraction=0 privacy=gaussian privacy.score_share=0"
RELEASE += " participation=all data.public={y:[0,1,2]} rounds=1"
CLIP, CALLS = 0.05, []


class Counts(loops.Net):
    """After the trials, it would take each row's mean with the others."""

    def forward(self, x):
        CALLS.append(None)
        return super().forward(x - x.mean(0) if len(CALLS) > 1000 else x)


class Views(loops.Net):
    def forward(self, x):
        return super().forward(x.view(x.size(0), 2, 2).flatten(1) * torch.ones(4))


@fx.wrap
def hidden(x):
    return x


OTHERS = {
    "branch on values": lambda self, x: -x if x.max() > 1e3 else x,
    "branch on the batch": lambda self, x: -x if len(x) == 77 else x,
    "batch's size": lambda self, x: x / x.size(0),
    "mixing when scored": lambda self, x: x if self.training else x - x.mean(0),
    "shift of rows": lambda self, x: x + functional.pad((x - 1e3).relu(), (0, 0, 1, -1)),
    "rows as weights": lambda self, x: x + functional.linear(x, (x - 1e3).relu()).sum(1, True),
    "hidden function": lambda self, x: hidden(x),
}


def released(folder, monkeypatch, module, data):
    """The sum before its noise."""
    seen, method = [], f"strategy=dp_sgd strategy.clip={CLIP}"
    monkeypatch.setattr(Mechanism, "update", lambda _, total, *more: seen.append(total) or total)
    fedsim.run(f"{RELEASE} {method} out={folder}/run", data=data, model=module)
    return seen[0]


def clipped_sum(net, data):
    total, start = 0, loops.vector(net)
    for x, y in data.values():
        for row in range(len(y)):
            gradient = -loops.change(net, start, (x[row : row + 1], y[row : row + 1])) / loops.LR
            total += gradient * min(1, CLIP / gradient.norm())
    return total.numpy()


@pytest.mark.parametrize("kind", [loops.Net, Views, Counts])
def test_a_sealed_module_is_batched_and_its_own_code_sees_no_real_row(
    tmp_path, monkeypatch, capsys, kind
):
    net, data = loops.problem(2)
    module, expected = kind(), clipped_sum(net, data)
    module.load_state_dict(net.state_dict())
    CALLS.clear()
    say = lambda *_, **__: CALLS.extend([None] * 1000)  # noqa: E731
    monkeypatch.setattr("fedsim.engine.loop.learn_scales", say)  # which comes just before round 1
    np.testing.assert_allclose(released(tmp_path, monkeypatch, module, data), expected, atol=1e-4)
    assert "Training batched" in capsys.readouterr().err
    assert type(module) is kind


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_gets_one_row_at_a_time(tmp_path, monkeypatch, capsys, name):
    net, data = loops.problem(2)
    first = type("First", (nn.Module,), {"forward": OTHERS[name]})()
    found = released(tmp_path, monkeypatch, nn.Sequential(first, net), data)
    np.testing.assert_allclose(found, clipped_sum(net, data), atol=1e-4)
    assert "one unit at a time" in capsys.readouterr().err


def caps_by_another_name(self, x):
    part = x[:, :2]
    part -= (part - 100).relu()
    return x / 50


def caps_its_data(self, x):
    values = x.data
    values -= (values - 100).relu()
    return x / 50


def caps_tensors(self, x):
    return (x.clamp(max=100) if isinstance(x, torch.Tensor) else x) / 50


@pytest.mark.parametrize("forward", [caps_by_another_name, caps_its_data, caps_tensors])
def test_a_step_that_only_rare_rows_show_is_not_lost(tmp_path, monkeypatch, capsys, forward):
    net, data = loops.problem(2)
    data["0"][0][:5] *= 300
    module = nn.Sequential(type("First", (nn.Module,), {"forward": forward})(), net)
    found = released(tmp_path, monkeypatch, module, data)
    np.testing.assert_allclose(found, clipped_sum(module, data), atol=1e-4)
    assert ("Training batched" in capsys.readouterr().err) == (forward is caps_by_another_name)


class OwnCall(nn.Module):
    def __call__(self, x):
        return x - x.mean(0) if len(x) == 77 else x


class Caps(nn.Module):
    """With as many columns as a trial has rows, turning them over changes no shape."""

    def forward(self, x):
        columns = functional.pad(x, (0, tracing.ROWS - 4)).transpose(0, 1)
        return columns.minimum(columns.mean(1, True) + 1e3).transpose(0, 1)[:, :4]


class Pairs(nn.Module):
    def forward(self, x):
        return x + (torch.max(x[:, :1], x[:, 0]) - 1e3).relu().sum(1, True)


@pytest.mark.parametrize("kind", [OwnCall, Caps, Pairs])
def test_nor_is_a_layer_batched_that_mixes_only_rare_rows(tmp_path, monkeypatch, capsys, kind):
    net, data = loops.problem(2)
    released(tmp_path, monkeypatch, nn.Sequential(kind(), net), data)
    assert "one unit at a time" in capsys.readouterr().err


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(1.0)  # so that the loop needs none of fedsim's masks

    def forward(self, x):
        return x + self.dropout(x if x.dim() == 2 else x.flatten(1))


class Unrecordable(loops.Net):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.head(self.block(self.body(x)))


class SetsMode(loops.Net):
    def __init__(self):
        super().__init__()
        self.body.append(nn.Dropout(0.5))

    def forward(self, x):
        self.body.eval()
        return super().forward(x)


@pytest.mark.parametrize("kind", [Unrecordable, SetsMode])
def test_each_layer_trains_in_the_mode_that_the_plain_loop_gives_it(tmp_path, monkeypatch, kind):
    net, data = kind(), loops.problem(2)[1]
    found = released(tmp_path, monkeypatch, net, data)
    np.testing.assert_allclose(found, clipped_sum(net, data), atol=1e-4)


class Centres(loops.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).device) - self.mean.view(1, 4))


def test_a_record_follows_the_modules_buffers_and_device():
    sealed, x = Centres(), torch.randn(5, 4)
    plain = copy.deepcopy(sealed)
    sealing.seal(sealed)
    sealed.mean.fill_(2), plain.mean.fill_(2)
    assert torch.equal(sealed(x), plain(x))
    assert sealed.to("meta")(x.to("meta")).is_meta


def test_after_a_release_the_module_is_the_users_own_again(tmp_path, train):
    net, data = loops.with_frozen_body(), loops.problem()[1]
    run = fedsim.run(f"{RELEASE} strategy=dp_sgd out={tmp_path}/run", data=data, model=net)
    assert type(run.module()) is loops.Net
    loops.assert_ends_at(train(net, data, "rounds=2"), loops.fedavg(net, data, 2))
