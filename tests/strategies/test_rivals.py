"""SCAFFOLD, Ditto and IFCA, each against a direct statement of its paper."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedsim
from fedsim.engine.experiment import resume
from tests.support.helpers import assert_same_bits, connected, save, tensors, unequal_table
from tests.support.rounds import after_each_round, crashed

METHODS = ["scaffold", "ditto", "ifca strategy.components=2 strategy.restarts=2"]
PARTIAL = "participation=uniform participation.per_round=3"
LR, STEPS, ROUNDS = 0.05, 3, 6
EXACT = f"strategy.lr={LR} strategy.batch_size=null rounds={ROUNDS} evaluate_every=0"


class Clients:
    """Six regressions that differ in their sizes, inputs and slopes."""

    def __init__(self, folder):
        rng = np.random.default_rng(0)
        self.n = np.array([4, 12, 7, 9, 5, 8])
        self.x = [np.c_[rng.normal(rng.normal(size=2), 1, (n, 2)), np.ones(n)] for n in self.n]
        self.y = [x @ rng.normal(0, 2, 3) + rng.normal(size=len(x)) for x in self.x]
        table = pd.DataFrame(np.concatenate(self.x)[:, :2], columns=["a", "b"])
        table = table.assign(site=np.repeat(range(6), self.n), y=np.concatenate(self.y))
        self.words = f"{save(table, folder)} data.scale=none"

    def loss(self, i, theta):
        return np.mean((self.x[i] @ theta - self.y[i]) ** 2) / 2

    def gradient(self, i, theta, rows=slice(None)):
        x, y = self.x[i][rows], self.y[i][rows]
        return x.T @ (x @ theta - y) / len(y)

    def descend(self, i, theta):
        for _ in range(STEPS):
            theta = theta - LR * self.gradient(i, theta)
        return theta

    def mean(self, vectors):
        """Of a dict by client."""
        return np.average(list(vectors.values()), axis=0, weights=self.n[list(vectors)])


@pytest.fixture
def clients(tmp_path):
    return Clients(tmp_path)


@pytest.fixture
def rounds(monkeypatch):
    """Who was asked in each round, and the server's state after it."""
    seen = []
    after_each_round(monkeypatch, lambda s, r, state: seen.append((s.cohort(r), state)))
    return seen


def flat(named, prefix=""):
    weight, bias = named[f"{prefix}weight"], named[f"{prefix}bias"]
    return np.concatenate([weight[..., 0, :], bias], axis=-1)


@pytest.mark.parametrize("more", ["", f"{PARTIAL} runtime.nodes=2"])
def test_scaffold_is_its_paper(run, clients, rounds, more):
    """An epoch gives the clients different numbers of steps."""
    settings = "strategy.batch_size=4 strategy.shuffle=false strategy.server_lr=1.5"
    words = f"strategy=scaffold strategy.lr={LR} rounds={ROUNDS} strategy.local.weight_decay=0.1"
    found = run(clients.words, words, settings, more)
    x, c, c_i = np.zeros(3), np.zeros(3), np.zeros((6, 3))
    for cohort, _ in rounds:
        changes = {}
        for i in cohort:
            y, batches = x, [slice(first, first + 4) for first in range(0, clients.n[i], 4)]
            for batch in batches:
                y = y - LR * (clients.gradient(i, y, batch) + 0.1 * y - c_i[i] + c)
            c_i[i], changes[i] = c_i[i] - c + (x - y) / (len(batches) * LR), y - x
        x, c = x + 1.5 * clients.mean(changes), clients.mean(dict(enumerate(c_i)))
    np.testing.assert_allclose(flat(tensors(found)), x, atol=1e-5)


def test_scaffold_reaches_the_least_squares_fit_and_fedavg_does_not(run, clients):
    fit = np.linalg.lstsq(np.concatenate(clients.x), np.concatenate(clients.y))[0]
    words = "strategy.lr=0.02 strategy.batch_size=null strategy.local.steps=20 rounds=60"

    def gap(name):
        found = run(clients.words, f"strategy={name} evaluate_every=0", words)
        return np.abs(flat(tensors(found)) - fit).max()

    assert gap("scaffold") < 1e-4
    assert gap("fedavg") > 0.1


@pytest.mark.parametrize(
    ("more", "own_lr"),
    [("", LR), ("participation=uniform participation.per_round=1 strategy.personal_lr=0.02", 0.02)],
)
def test_ditto_is_its_paper(run, clients, rounds, more, own_lr):
    found = run(clients.words, f"strategy=ditto strategy.mu=2 strategy.epochs={STEPS}", EXACT, more)
    w, v = np.zeros(3), {}
    for cohort, _ in rounds:
        for k in cohort:
            v.setdefault(k, w)
            for _ in range(STEPS):
                v[k] = v[k] - own_lr * (clients.gradient(k, v[k]) + 2 * (v[k] - w))
        w = clients.mean({k: clients.descend(k, w) for k in cohort})
    assert (len(v) < 6) == bool(more)
    np.testing.assert_allclose(flat(tensors(found)), w, atol=1e-5)
    personal = flat(tensors(found), "personal/")
    np.testing.assert_allclose(personal, [v.get(k, w) for k in range(6)], atol=1e-5)
    shared = flat(load_file(found.folder / "model_shared.safetensors"))
    np.testing.assert_allclose(shared, w, atol=1e-5)


@pytest.mark.parametrize("more", ["", f"{PARTIAL} runtime.nodes=2"])
def test_ifca_is_its_paper_from_each_start(run, clients, rounds, more):
    words = f"strategy=ifca strategy.components=2 strategy.local.steps={STEPS}"
    found = run(clients.words, words, EXACT, more)
    restarts = rounds[0][1]["theta"].astype(float)  # the first round's picks are by lot
    assert len(np.unique(restarts, axis=0)) > 1
    for cohort, _ in rounds[1:]:
        totals = []
        for theta in restarts:
            losses = {i: [clients.loss(i, model) for model in theta] for i in cohort}
            totals.append(clients.mean({i: min(each) for i, each in losses.items()}))
            for j, model in enumerate(theta):
                if members := [i for i in cohort if np.argmin(losses[i]) == j]:
                    theta[j] = clients.mean({i: clients.descend(i, model) for i in members})
    np.testing.assert_allclose(rounds[-1][1]["theta"], restarts, atol=1e-5)

    saved = [flat(load_file(found.folder / f"model_component_{j}.safetensors")) for j in (1, 2)]
    picks = [np.argmin([clients.loss(i, model) for model in saved]) + 1 for i in range(6)]
    assert list(found.clients["component"]) == picks
    if not more:
        best = restarts[np.argmin(totals)]
        np.testing.assert_allclose(np.sort(saved, axis=0), np.sort(best, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    "model", ["linear", pytest.param("mlp model.hidden=[8]", marks=pytest.mark.slow)]
)
def test_ifca_recovers_the_mixtures_groups(run, model):
    words = f"data=mixture data.clients=60 data.rows=20 model={model} strategy=ifca"
    found = run(words, "strategy.lr=0.1 rounds=25 evaluate_every=0").clients["component"]
    table = pd.crosstab(connected(words).federation.truth["labels"], found)
    assert table.shape == (3, 3) and np.count_nonzero(table) == 3


def test_ifca_warns_of_a_model_that_nobody_picks(run, clients):
    found = run(clients.words, "strategy=ifca strategy.components=7 strategy.restarts=1 rounds=2")
    assert "Lower strategy.components" in " ".join(found.summary["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_with_batch_norm_and_absentees_resumes_to_the_same_bits(
    run, tmp_path, monkeypatch, method
):
    table = save(unequal_table(clients=5), tmp_path).replace("fraction=0", "fraction=0.2")
    words = (
        f"{table} strategy={method} model._target_=tests.support.modules.with_batch_norm rounds=8 "
    )
    words += "participation=uniform participation.per_round=2 participation.dropout=0.7 "
    words += "runtime.nodes=2 evaluate_every=4 strategy.batch_size=null"
    words += " strategy.server_lr=3" if method == "scaffold" else ""
    whole = run(words)
    assert (whole.history["clients"] == 0).any()
    variance = tensors(whole)["0.running_var"]
    assert np.all(variance > 0) and np.all(variance != 1)
    stopped = crashed(tmp_path / "stopped", words, monkeypatch, saved_after=4)
    assert_same_bits(resume(stopped).folder, whole.folder)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scaffold strategy.local.optimizer=adam", "plain SGD"),
        ("scaffold strategy.local.momentum=0.9", "plain SGD"),
        ("scaffold strategy.local.schedule=cosine", "plain SGD"),
        ("scaffold strategy.mu=1", "no setting strategy.mu"),
    ],
)
def test_what_cannot_take_effect_is_refused(run, clients, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(clients.words, f"strategy={words}")
