"""What a user's own method draws follows the seed, and what it sends is counted as it is."""

import random
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.aggregation.door import Door, Stage, Step
from fedsim.engine.experiment import resume
from fedsim.method import own_draws
from fedsim.site.rules import Rules
from tests.support.helpers import PUBLIC, assert_same_model, connected, save, tensors, unequal_table


def draws():
    return np.array([np.random.rand(), random.random(), torch.rand(()).item()])  # noqa: NPY002


@dataclass
class Wandering(fedsim.Strategy):
    def initial_state(self):
        asked = [self.federation.ask(fedsim.Request("roll"))["roll"] for _ in range(2)]
        return {"parameters": np.zeros(4), "seen": np.array([draws(), *asked])}

    def update(self, state, reply):
        seen = np.vstack([state["seen"], draws(), reply["update"][:3]])
        return {"parameters": reply["update"] + seen.sum(), "seen": seen}

    def report(self, state):
        return fedsim.Report(result={"seen": [*state["seen"].ravel().tolist(), *draws().tolist()]})

    def private_form(self):
        return fedsim.PrivateForm(clip=1.0)


class Plain(Wandering):
    def initial_state(self):
        return {"parameters": np.zeros(4), "seen": np.zeros((0, 3))}

    def update(self, state, reply):
        return state | {"parameters": state["parameters"] + reply["update"]}


@dataclass
class Rolling(fedsim.Client):
    def roll(self, request, cohort):
        return fedsim.Reply({"roll": draws()})

    def train(self, request, cohort):
        return fedsim.Reply(updates=torch.tensor([*draws(), 0]).repeat(len(cohort), 1))


@dataclass
class Constant(fedsim.Client):
    kind: str
    value: int

    def train(self, request, cohort):
        return fedsim.Reply(updates=np.full((len(cohort), 4), self.value, self.kind))


@pytest.fixture
def method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/strategy").mkdir(parents=True)

    def words(strategy, client, more=""):
        text = (
            f"name: own\n_target_: {__name__}.{strategy}\nclient:\n  _target_: {__name__}.{client}"
        )
        (tmp_path / "conf/strategy/own.yaml").write_text(f"{text}\n{more}")
        return f"{save(unequal_table(), tmp_path)} strategy=own rounds=3"

    return words


def test_the_seed_fixes_every_draw_and_no_two_are_alike(run, method):
    words = method("Wandering", "Rolling"), "runtime.nodes=2"
    first, again, other = (run(*words, f"seed={n}").summary["result"]["seen"] for n in (0, 0, 1))
    assert first == again
    assert len(set(np.round([*first, *other], 6))) == 2 * len(first)


def test_a_resume_draws_the_same(run, method):
    words = method("Wandering", "Rolling")
    resumed, whole = resume(run(words, "rounds=1").folder, ["rounds=3"], [__name__]), run(words)
    assert_same_model(resumed, whole, 0)
    assert resumed.summary["result"] == whole.summary["result"]


def test_the_callers_generators_are_put_back(run, method):
    words, found = method("Wandering", "Rolling"), []
    for between in (lambda: None, lambda: run(words)):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        between()
        found.append(draws())
    np.testing.assert_array_equal(*found)


def test_draws_that_may_be_secret_noise_do_not_follow_the_seed():
    secret = type("Secret", (Stage,), {"step": Step.NOISE, "protects": True})
    for stage in (secret(), object.__new__(Rules)):
        site, found = type("Site", (), {"door": Door(stage), "seed": 0}), set()
        for _ in range(2):
            with own_draws.of_client(site, "train"):
                found.add(draws()[0])
        assert len(found) == 2


def test_secret_noise_stays_secret(run, method):
    words = method("Plain", "Constant", "kind: float32\nvalue: 0")
    words += " privacy=gaussian privacy.noise_source=entropy " + PUBLIC
    assert not np.array_equal(*(tensors(run(words))["weight"] for _ in range(2)))


def test_torch_is_not_loaded_for_them(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    with own_draws.randomness.all_globals(np.random.default_rng(0)):
        assert "torch" not in sys.modules


@pytest.mark.parametrize("nodes", [1, 12])
@pytest.mark.parametrize(
    ("kind", "value"), [("int8", 100), ("bool", 1), ("float16", 30_000), ("float32", 1)]
)
@pytest.mark.slow
def test_updates_are_counted_in_their_type_and_summed_in_full(run, method, kind, value, nodes):
    words = method("Plain", "Constant", f"kind: {kind}\nvalue: {value}")
    result = run(words, f"runtime.nodes={nodes}")
    assert result.summary["bytes_sent"] == 3 * 12 * 4 * np.dtype(kind).itemsize
    assert tensors(result)["bias"] == 3 * 12 * value


def test_the_federations_sizes_are_those_of_its_clients(tmp_path):
    table = unequal_table()
    words = save(table, tmp_path), "strategy=fedavg data.test_fraction=0.25"
    federation = connected(*words).federation
    sizes, rows = federation.sizes, table["site"].value_counts()[federation.names.astype(int)]
    assert len(sizes) == 12 and list(sizes) == sizes["train"].tolist()
    assert (sizes + sizes["test"]).tolist() == rows.tolist()
    assert type(sizes / sizes.sum()) is type(sizes[:2]) is np.ndarray
    assert pd.DataFrame(index=federation.names).assign(n=sizes)["n"].tolist() == list(sizes)
    assert isinstance(sizes.sum(), np.integer)
