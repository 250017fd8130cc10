"""Training changes nothing that the user holds, and trains it as it would a new module."""

import copy
import threading
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from tests.support.helpers import tensors, unequal_table
from tests.support.plain_loop import ROWS, assert_same_state, plain_fedavg, saved_rows

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(ROWS, 6)).astype(np.float32), np.arange(ROWS) % 3
HELD = {}


def fresh():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 5), nn.InstanceNorm1d(1, track_running_stats=True))
    body.insert(1, nn.Unflatten(1, (1, 5)))
    return nn.Sequential(body, nn.Flatten(), nn.Linear(5, 3))


def whole():
    return HELD["module"]


def backbone():
    return nn.Sequential(HELD["module"][0], nn.Flatten(), fresh()[2])


def memory():
    module = fresh()
    module.load_state_dict(HELD["module"].state_dict(), assign=True)
    return module


def parameter():
    module = fresh()
    module[2].weight = HELD["module"][2].weight
    return module


@cache
def loaded_once():
    return fresh()[0]


def cached():
    return nn.Sequential(loaded_once(), nn.Flatten(), fresh()[2])


def kept():
    HELD["module"] = fresh().eval()
    return HELD["module"]


@pytest.mark.parametrize("make", [whole, backbone, memory, parameter, cached, kept])
@pytest.mark.slow
def test_a_held_module_is_left_as_it_was(run, tmp_path, make):
    HELD["module"] = fresh().eval()
    words = saved_rows(tmp_path, X, Y), f"model._target_={__name__}.{make.__name__}"
    expected = plain_fedavg(fresh, X, Y)
    for _ in range(2):
        assert_same_state(tensors(run(*words)), expected)
    held = HELD["module"]
    assert_same_state(held.state_dict(), fresh().state_dict(), 0)
    assert_same_state(loaded_once().state_dict(), fresh()[0].state_dict(), 0)
    assert not any(layer.training for layer in held.modules())
    assert all(p.requires_grad and p.grad is None for p in held.parameters())


def test_a_held_module_keeps_its_type_and_its_frozen_weights(run, tmp_path):
    words = saved_rows(tmp_path, X, Y)
    first = run(words, f"model._target_={__name__}.fresh")
    held = HELD["module"] = fresh().double()
    held[0].requires_grad_(False)
    before = copy.deepcopy(held.state_dict())
    run(words, f"model._target_={__name__}.whole init={first.folder}")
    torch.testing.assert_close(held.state_dict(), before, rtol=0, atol=0)
    assert [p.requires_grad for p in held.parameters()] == [False, False, True, True]


class Hooked(nn.Module):
    """Its hooks name the module and its parameters, which a plain `deepcopy` would not follow."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(6, 3), nn.Linear(3, 3)
        self.first.register_forward_hook(lambda layer, x, out: setattr(self, "early", out))
        self.second.weight.register_hook(lambda gradient: gradient.triu())

    def forward(self, x):
        return self.second(self.first(x).tanh()) + self.early


def test_the_hooks_of_a_held_module_follow_its_copy(run, tmp_path):
    HELD["module"] = Hooked()
    found = run(saved_rows(tmp_path, X, Y), f"model._target_={__name__}.whole")
    assert_same_state(tensors(found), plain_fedavg(Hooked, X, Y))
    assert not hasattr(HELD["module"], "early")


class Reaching(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, HELD["module"].weight, self.bias)


def locked():
    module = fresh()
    module.lock = threading.Lock()
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: Reaching(6, 3), "still uses the original layers"), (locked, "can't be copied")],
)
def test_a_held_module_with_no_true_copy_is_refused(run, tmp_path, make, message):
    HELD["module"] = make()
    with pytest.raises(fedsim.InputError, match=message):
        run(saved_rows(tmp_path, X, Y), f"model._target_={__name__}.whole")


def rows():
    return {"a": HELD["rows"]}


def in_place():
    return nn.Sequential(nn.ReLU(inplace=True), nn.LazyLinear(1))


def test_held_rows_are_left_as_they_were(run, tmp_path):
    x, y = HELD["rows"] = torch.tensor(X), torch.tensor(X[:, 0] + 5)
    words = f"model._target_={__name__}.in_place strategy=fedavg rounds=1 data.scale=standard"
    run(f"data=torch data.factory={__name__}.rows data.test_fraction=0", words)
    assert np.array_equal(x, X) and np.array_equal(y, X[:, 0] + 5)
    table = unequal_table()
    fedsim.run(f"data.client=site data.target=y {words} out={tmp_path}/frame", data=table)
    assert table.equals(unequal_table())
