"""Targets of any shape, a module's own loss and metrics, and starting from an earlier run."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.cli import main
from fedsim.engine.experiment import resume
from tests.support.helpers import assert_same_model, save, tensors, unequal_table
from tests.support.plain_loop import ROWS, assert_same_state, plain_fedavg, saved_rows

rng = np.random.default_rng(0)
X, IDS = rng.normal(size=(ROWS, 6)).astype(np.float32), rng.integers(5, size=(ROWS, 6))
NEXT = np.where(np.arange(6) < 2 + np.arange(ROWS)[:, None] % 5, (IDS + 1) % 5, -100)


def layer(outputs):
    torch.manual_seed(0)
    return nn.Linear(6, outputs)


def head(width):
    return layer(width)


class Tagger(nn.Module):
    def __init__(self, vocabulary, outputs, classes_first=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.classes_first = nn.Embedding(vocabulary, outputs), classes_first

    def forward(self, x):
        return self.table(x).mT if self.classes_first else self.table(x)


def by_token(outputs, y):
    each = functional.cross_entropy(outputs.mT, y, reduction="none")
    return (each.sum(1) / (y >= 0).sum(1)).mean()


def loaded(module, state):
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return module.eval().requires_grad_(False)


def test_several_outputs_are_scaled_each_by_itself(run, tmp_path):
    x, y = X.astype(float), X[:, :2] * [1.0, 500.0] + [3, -2000]
    words = saved_rows(tmp_path, x, y), "model=linear data.scale=standard"
    result = run(*words, "rounds=150")
    found = result.predict(tmp_path / "rows.npz")[["prediction_1", "prediction_2"]]
    np.testing.assert_allclose((found - y) / y.std(0), 0, atol=0.02)
    metrics = result.summary["metrics"]
    assert metrics["train_mse"] == pytest.approx(np.mean((found.to_numpy() - y) ** 2), rel=1e-3)
    assert metrics["constant_train_mse"] == pytest.approx(y.var(0).mean())

    found = tensors(run(saved_rows(tmp_path, X, X[:, :2]), f"model._target_={__name__}.layer"))
    loss = lambda outputs, y: functional.mse_loss(outputs, y) / 2  # noqa: E731
    assert_same_state(found, plain_fedavg(lambda: layer(2), X, X[:, :2], loss))


def test_several_labels(run, tmp_path):
    y = (X[:, :4] > 0).astype(np.float32)
    result = run(saved_rows(tmp_path, X, y), f"model._target_={__name__}.layer")
    expected = plain_fedavg(lambda: layer(4), X, y, functional.binary_cross_entropy_with_logits)
    assert_same_state(tensors(result), expected)
    chances = loaded(layer(4), expected)(torch.tensor(X)).sigmoid().numpy()
    assert result.summary["metrics"]["train_accuracy"] == pytest.approx(
        np.mean((chances > 0.5) == y)
    )
    found = result.predict(tmp_path / "rows.npz").filter(like="probability")
    np.testing.assert_allclose(found, chances, atol=1e-5)


@pytest.mark.parametrize("classes_first", [False, True])
def test_a_label_for_each_token(run, tmp_path, classes_first):
    words = f"model._target_={__name__}.Tagger model.classes_first={classes_first}"
    result = run(saved_rows(tmp_path, IDS, NEXT), words, "runtime.nodes=2")
    expected = plain_fedavg(lambda: Tagger(5, 5), IDS, NEXT, by_token)
    assert_same_state(tensors(result), expected)
    outputs = loaded(Tagger(5, 5), expected)(torch.tensor(IDS))
    loss = by_token(outputs, torch.tensor(NEXT)).item()
    assert result.summary["metrics"]["train_log_loss"] == pytest.approx(loss, rel=1e-5)
    found = result.predict(tmp_path / "rows.npz").filter(like="prediction")
    np.testing.assert_array_equal(found, outputs.argmax(2))


def test_a_wide_head_is_indexed_by_the_labels_themselves(run, tmp_path):
    y = np.array([7, 0, 3])[np.arange(ROWS) % 3]
    result = run(saved_rows(tmp_path, X, y), f"model._target_={__name__}.head model.width=10")
    expected = plain_fedavg(lambda: layer(10), X, y)
    assert_same_state(tensors(result), expected)
    best = loaded(layer(10), expected)(torch.tensor(X)).argmax(1).numpy()
    assert result.summary["metrics"]["train_accuracy"] == pytest.approx(np.mean(best == y))
    assert list(result.predict(tmp_path / "rows.npz")["prediction"]) == list(map(str, best))


class OwnCrossEntropy(nn.Sequential):
    def __init__(self, width):
        super().__init__(layer(width))

    def loss(self, outputs, y):
        return functional.cross_entropy(outputs, y, reduction="none")


@pytest.mark.parametrize(("width", "places"), [(8, [0, 2, 5]), (4, [0, 1, 2])])
def test_an_own_loss_gets_the_labels_themselves_if_it_can_take_them(run, tmp_path, width, places):
    y, kind = np.array([0, 2, 5]), np.arange(ROWS) % 3
    words = f"model._target_={__name__}.OwnCrossEntropy model.width={width}"
    expected = plain_fedavg(lambda: OwnCrossEntropy(width), X, np.array(places)[kind])
    assert_same_state(tensors(run(saved_rows(tmp_path, X, y[kind]), words)), expected)


@pytest.mark.parametrize("labels", [[0, 1, 3], [-1, 1]])
def test_an_own_loss_is_never_given_other_numbers_than_it_expects(run, tmp_path, labels):
    y = np.resize(labels, ROWS)
    words = saved_rows(tmp_path, X, y), f"model._target_={__name__}.Gaussian"
    with pytest.raises(fedsim.InputError, match=r"Gaussian\.loss would get them as 0, 1"):
        run(*words)
    expected = plain_fedavg(Gaussian, X, y, Gaussian(reduced=True).loss, rounds=1)
    assert_same_state(tensors(run(*words, "data.task=regression rounds=1")), expected)


class Gaussian(nn.Sequential):
    """A mean and a log-variance, which only its own loss understands."""

    def __init__(self, reduced=False):
        super().__init__(layer(2))
        self.reduced = reduced

    def loss(self, outputs, y):
        each = outputs[:, 1] + (outputs[:, 0] - y) ** 2 * (-outputs[:, 1]).exp()
        return each.mean() if self.reduced else each

    def metrics(self, outputs, y):
        return {"mae": (outputs[:, 0] - y).abs()}


@pytest.mark.parametrize("reduced", [False, True])
def test_a_modules_own_loss_and_metrics(run, tmp_path, reduced):
    y, words = X[:, 0] / 2, f"model._target_={__name__}.Gaussian model.reduced={reduced}"
    result = run(saved_rows(tmp_path, X, y), words)
    expected = plain_fedavg(Gaussian, X, y, Gaussian(reduced=True).loss)
    assert_same_state(tensors(result), expected)
    outputs, metrics = loaded(Gaussian(), expected)(torch.tensor(X)), result.summary["metrics"]
    loss = Gaussian(reduced=True).loss(outputs, torch.tensor(y)).item()
    assert metrics["train_loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["train_mae"] == pytest.approx(np.abs(outputs[:, 0].numpy() - y).mean(), abs=1e-5)
    assert "train_mse" not in metrics and "train_mae" in result.clients
    found = result.predict(tmp_path / "rows.npz").filter(like="output")
    np.testing.assert_allclose(found, outputs, atol=1e-5)


@pytest.mark.slow
def test_own_metrics_reach_a_comparison(tmp_path):
    words = saved_rows(tmp_path, X, X[:, 0] / 2).replace("test_fraction=0", "test_fraction=0.3")
    words += f" model._target_={__name__}.Gaussian strategy=fedavg,local seed=0 out={tmp_path}/c"
    for metric, extra in (("test_loss", []), ("test_mae", ["metric=test_mae"])):
        assert main(["compare", *words.split(), *extra]) == 0
        assert pd.read_csv(tmp_path / "c/table.csv")[metric].notna().all()


@pytest.mark.parametrize(
    ("member", "function", "message"),
    [
        ("loss", lambda self, outputs, y: outputs.sum(0)[:1], "a value for each row"),
        ("loss", lambda self, outputs, y: outputs @ y[:1], r"Gaussian\.loss\(outputs, y\) fails"),
        ("metrics", lambda self, outputs, y: {"mae": y.mean()}, "a dict of tensors"),
        ("metrics", lambda self, outputs, y: {"rows": y}, "the name 'rows'"),
        ("loss", None, r"gives \(2, 2\), not \(2, 1\)"),
    ],
)
def test_unusable_functions_are_refused(run, tmp_path, monkeypatch, member, function, message):
    monkeypatch.setattr(Gaussian, member, function)
    with pytest.raises(fedsim.InputError, match=message):
        run(saved_rows(tmp_path, X, X[:, 0] / 2), f"model._target_={__name__}.Gaussian")


@pytest.mark.parametrize("strategy", ["glm", "fedem", "qagg"])
def test_methods_for_one_target_refuse_several(run, tmp_path, strategy):
    words = saved_rows(tmp_path, X, X[:, :2]).partition(" strategy=")[0]
    with pytest.raises(fedsim.InputError, match="one number or class for each row"):
        run(words, f"strategy={strategy}")


@pytest.mark.parametrize("model", ["lstm", "transformer"])
@pytest.mark.parametrize("y", [NEXT, IDS[:, 0] % 2], ids=["by_token", "by_row"])
@pytest.mark.slow
def test_the_sequence_models_learn(run, tmp_path, model, y):
    words = f"model={model} rounds=8 strategy.local.optimizer=adam strategy.lr=0.02"
    metrics = run(saved_rows(tmp_path, IDS, y), words, "evaluate_every=0").summary["metrics"]
    assert metrics["train_accuracy"] > 0.9 > 0.7 > metrics["constant_train_accuracy"]


@pytest.mark.parametrize("strategy", ["fedavg", "dp_sgd"])
def test_a_token_model_trains_privately_with_public_labels(run, tmp_path, strategy):
    words = saved_rows(tmp_path, IDS, NEXT).partition(" strategy=")[0], f"strategy={strategy}"
    words += (
        "model=lstm privacy=gaussian privacy.noise_source=entropy data.public={y:[0,1,2,3,4]}",
    )
    with pytest.raises(fedsim.InputError, match=r"set model\.vocabulary"):
        run(*words)
    assert tensors(run(*words, "model.vocabulary=7"))["embedding.weight"].shape == (7, 64)


def backbone(inputs, outputs, frozen=False):
    first = nn.Linear(inputs, 50).requires_grad_(not frozen)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(50, outputs))


def test_a_run_starts_from_an_earlier_one_and_trains_only_its_head(run, tmp_path):
    table, words = unequal_table(), f"strategy=fedavg model._target_={__name__}.backbone rounds=2"
    first = run(save(table, tmp_path), words)
    # Other rows would be scaled otherwise, which the earlier weights know nothing of.
    later = save(table.assign(b=table["b"] + 5), tmp_path, "later.csv"), words, "model.frozen=true"
    later += (f"init={first.folder} seed=1",)
    still = run(*later, "strategy.lr=1e-12")
    pd.testing.assert_frame_equal(*(r.predict(tmp_path / "table.csv") for r in (first, still)))

    tuned = run(*later, "privacy=gaussian privacy.noise_source=seed strategy=fedavgm")
    before, after = tensors(first), tensors(tuned)
    assert [np.array_equal(before[n], after[n]) for n in ("0.weight", "2.weight")] == [True, False]
    saved = load_file(tuned.folder / "checkpoint/state.safetensors")
    assert saved["server/parameters"].shape == saved["server/m"].shape == (51,)
    assert tuned.summary["bytes_sent"] == 2 * 12 * 51 * 8
    assert "the run that it starts from" in " ".join(tuned.summary["privacy"]["not_covered"])
    assert_same_model(resume(run(*later).folder, ["rounds=4"]), run(*later, "rounds=4"), 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.hidden=[5]", "holds another model"),
        ("data.features=[a,b]", "its inputs were a, b, c"),
        ("init=nowhere", "is not a finished run"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(run, tmp_path, words, message):
    usual = save(unequal_table(), tmp_path), "strategy=fedavg model=mlp rounds=1"
    with pytest.raises(fedsim.InputError, match=message):
        run(*usual, f"init={run(*usual).folder}", words)
