"""What a researcher's own method can rely on."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import fedsim
from tests.support.helpers import connected, tensors
from tests.support.plain_loop import CLIENT, ROWS, SIZES

RNG = np.random.default_rng(0)
X = RNG.normal([5, -3, 0], [0.1, 2, 1], (ROWS, 3)).astype(np.float32)
Y = RNG.normal(size=ROWS).astype(np.float32)
NORMED = f"model._target_={__name__}.normed"


def normed(inputs):
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, 2), nn.Linear(2, 1))


@dataclass
class Server(fedsim.Strategy):
    """It treats all as a gradient, and decays all."""

    def update(self, state, reply):
        assert not any("buffers" in name for name in reply.sums)
        return {"parameters": 0.9 * state["parameters"] - 0.1 * reply["update"] / reply["weight"]}

    def private_form(self):
        return fedsim.PrivateForm(1.0)


@dataclass
class Client(fedsim.Client):
    """Two steps a round, of which it sends the last gradient's sign."""

    def train(self, request, cohort):
        at = request["parameters"]
        for step in range(2):
            gradients, _ = self.trainer.gradients(at, cohort, step=step)
            at = at - 0.1 * gradients
        return fedsim.Reply({"weight": len(cohort)}, updates=np.sign(gradients))


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conf/strategy").mkdir(parents=True)
    block = {"_target_": f"{__name__}.Server", "client": {"_target_": f"{__name__}.Client"}}
    Path("conf/strategy/own.yaml").write_text(json.dumps(block))
    np.savez("rows.npz", x=X, y=Y, client=CLIENT)
    return "data=npz data.path=rows.npz data.test_fraction=0 data.scale=none strategy=own rounds=3"


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_core_moves_buffers_as_a_plain_loop_does(run, own, nodes):
    saved = tensors(run(own, NORMED, f"runtime.nodes={nodes}"))
    kept = 0.9**6  # BatchNorm's momentum is 0.1, and each client takes 6 steps
    rows = [X[client == CLIENT] for client in range(len(SIZES))]
    means, variances = [r.mean(0) for r in rows], [r.var(0, ddof=1) for r in rows]
    assert saved["0.running_mean"] == pytest.approx((1 - kept) * np.mean(means, 0), rel=1e-4)
    assert saved["0.running_var"] == pytest.approx(
        kept + (1 - kept) * np.mean(variances, 0), rel=1e-4
    )


def test_buffers_that_no_array_can_take_stop_the_run(run, own, monkeypatch):
    def halves(self):
        return {"half": self.federation.model.initial / 2}

    monkeypatch.setattr(Server, "initial_state", halves)
    monkeypatch.setattr(Server, "fitted", lambda _, state: {"parameters": 2 * state["half"]})
    monkeypatch.setattr(
        Server, "request", lambda s, state: fedsim.Request("train", s.fitted(state))
    )
    monkeypatch.setattr(Server, "update", lambda _, state, reply: state)
    with pytest.raises(fedsim.RunError, match="Keep the shared model in the state as `parameters`"):
        run(own, NORMED)


def test_a_personal_model_made_by_gradients_has_the_shared_statistics(run, own, monkeypatch):
    def personal(self, request, cohort):
        start = self.site.model.initial
        return start - self.trainer.gradients(start, cohort)[0]

    monkeypatch.setattr(Client, "personal", personal)
    saved = tensors(run(own, NORMED))
    assert saved["0.running_mean"].any()
    assert "personal/0.weight" in saved and "personal/0.running_mean" not in saved  # all share it


@pytest.mark.parametrize("width", [3, 5, 8])
def test_columns_of_private_updates_are_never_cut_off(run, own, monkeypatch, width):
    def train(self, request, cohort):
        return fedsim.Reply(updates=np.ones((len(cohort), width)))

    monkeypatch.setattr(Client, "train", train)
    with pytest.raises(fedsim.RunError, match="a column for each of the model's 4 numbers"):
        run(own, "privacy=gaussian privacy.noise_source=seed")


def test_a_client_without_training_rows_never_reaches_the_method(run, own, monkeypatch):
    def personal(self, request, cohort):
        assert cohort.sizes.all()
        return np.ones((len(cohort), 4))

    monkeypatch.setattr(Client, "personal", personal)
    np.savez("rows.npz", x=X, y=Y, client=CLIENT, is_test=(CLIENT == 1) | (np.arange(ROWS) == 0))
    result = run(own.replace(" data.test_fraction=0", ""))
    saved, scores = tensors(result), result.clients.set_index("client")["test_mse"].dropna()
    shared = X[CLIENT == 1] @ saved["weight"][0] + saved["bias"]
    expected = [(X[0].sum() + 1 - Y[0]) ** 2, np.mean((shared - Y[CLIENT == 1]) ** 2)]
    assert scores.tolist() == pytest.approx(expected, rel=1e-4)


def test_further_models_are_saved_and_scored_beside_the_personal_ones(run, own, monkeypatch):
    other = np.array([0, 1, 0, 2], np.float32)
    monkeypatch.setattr(Client, "personal", lambda _, request, cohort: np.zeros((len(cohort), 4)))
    monkeypatch.setattr(Server, "report", lambda *_: fedsim.Report(models={"shared": other}))
    result = run(own)
    errors, metrics = (X[:, 1] + 2 - Y) ** 2, result.summary["metrics"]
    assert metrics["train_mse"] == pytest.approx(np.mean(Y**2))
    assert metrics["shared_train_mse"] == pytest.approx(errors.mean())
    by_client = np.bincount(CLIENT, errors) / SIZES
    assert result.clients["shared_train_mse"].tolist() == pytest.approx(by_client)
    saved = load_file(result.folder / "model_shared.safetensors")
    assert {name: array.tolist() for name, array in saved.items()} == {
        "weight": [[0, 1, 0]],
        "bias": [2],
    }


@pytest.mark.parametrize(("name", "size"), [("../up", 4), ("constant", 4), ("fine", 3)])
def test_a_further_model_needs_a_plain_name_and_the_right_size(run, own, monkeypatch, name, size):
    monkeypatch.setattr(Server, "report", lambda *_: fedsim.Report(models={name: np.ones(size)}))
    with pytest.raises(fedsim.RunError, match=r"Report\(models"):
        run(own)


@pytest.mark.parametrize("model", ["model=linear", f"model._target_={__name__}.hooked"])
def test_each_client_takes_its_own_number_of_steps(run, own, monkeypatch, model):
    steps, pull = np.array([1, 4, 2, 4]), np.array([0.5, 0, 0, -1], np.float32)

    def train(self, request, cohort):
        assert self.trainer.steps(cohort, How).tolist() == [2] * len(cohort)
        changes, _ = self.trainer.sgd(
            np.zeros(4), cohort, How, correction=pull, steps=steps[cohort.ids]
        )
        return fedsim.Reply(rows={"changes": changes})

    monkeypatch.setattr(Client, "train", train)
    monkeypatch.setattr(Server, "update", lambda _, state, reply: state | reply.rows)
    monkeypatch.setattr(Server, "report", lambda _, s: fedsim.Report({"c": s["changes"].tolist()}))
    found = run(own, model).summary["result"]["c"]
    for client, count in enumerate(steps):
        x, theta = np.c_[X, np.ones(ROWS)][client == CLIENT], np.zeros(4)
        for _ in range(count):
            theta -= How.lr * (x.T @ (x @ theta - Y[client == CLIENT]) / len(x) + pull)
        assert found[client] == pytest.approx(theta, abs=1e-6)


class How:
    lr, epochs, batch_size, shuffle, mu = 0.01, 2, None, False, 0.0


def hooked(inputs):
    """It trains in the plain loop."""
    layer = nn.Linear(inputs, 1)
    layer.register_forward_hook(lambda *_: None)
    return layer


def test_layers_are_found_by_name_or_class(own):
    model = connected(own, NORMED).federation.model

    def names(*layers):
        return {name for name, part in model.to_tensors(model.mask(*layers)).items() if part.all()}

    assert names("2") == {"2.weight", "2.bias"}
    assert names("*.bias", "1.weight") == {"0.bias", "1.bias", "2.bias", "1.weight"}
    assert names(nn.BatchNorm1d) == {"0.weight", "0.bias", "0.running_mean", "0.running_var"}
    assert model.mask(nn.Sequential).all()
    with pytest.raises(fedsim.InputError, match=r"no layer Conv2d.*0\.weight"):
        model.mask(torch.nn.Conv2d)
