"""Transforms, and the settings for local training: each takes effect or is refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import fedsim
from fedsim.engine.experiment import resume
from tests.support.helpers import assert_same_model, tensors
from tests.support.plain_loop import ROWS, assert_same_state, plain_fedavg, saved_rows

X, Y = np.random.default_rng(0).normal(size=(ROWS, 6)).astype(np.float32), np.arange(ROWS) % 3


def layer():
    torch.manual_seed(0)
    return nn.Linear(6, 3)


def flipped(row):
    return row.flip(0)


def noisy(row):
    return row + torch.randn(6) + np.random.rand()  # noqa: NPY002


def shortened(row):
    return row[1:]


@pytest.fixture
def words(tmp_path):
    return f"{saved_rows(tmp_path, X, Y)} model._target_={__name__}.layer"


def test_a_transform_changes_the_training_rows_and_not_the_scored_ones(run, words):
    result = run(words, f"data.transform={__name__}.flipped")
    expected = plain_fedavg(layer, X[:, ::-1].copy(), Y)
    assert_same_state(tensors(result), expected)
    outputs = torch.tensor(X @ expected["weight"].T + expected["bias"])
    loss = nn.functional.cross_entropy(outputs, torch.tensor(Y)).item()
    assert result.summary["metrics"]["train_log_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("strategy", ["fedavg", "dp_sgd"])
@pytest.mark.slow
def test_a_transforms_randomness_is_keyed(run, words, strategy):
    plain = f"{words.partition(' strategy=')[0]} strategy={strategy} model=mlp rounds=4"
    words = plain, f"data.transform={__name__}.noisy"
    expected = run(*words)
    assert_same_model(
        expected, resume(run(*words, "runtime.nodes=3 rounds=2").folder, ["rounds=4"]), 1e-6
    )
    assert not np.allclose(
        tensors(expected)["1.weight"], tensors(run(plain))["1.weight"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (f"data.transform={__name__}.shortened", r"the same shape, \(6,\), but gives \(5,\)"),
        ("data.transform=torch.nn.Identity", "must be a function"),
        ("strategy.local.steps=3 strategy.epochs=2", "Set only one"),
        ("strategy.local.optimizer=lion", "'sgd', 'adam' or 'adamw'"),
        ("strategy.local.momentun=0.5", r"Did you mean strategy\.local\.momentum"),
    ],
)
def test_mistakes_are_named(run, words, more, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(words, more)


@pytest.mark.parametrize(
    "setting", ["strategy.local.momentum=0.5", f"data.transform={__name__}.noisy"]
)
def test_an_exact_solution_refuses_settings_for_training(run, setting):
    with pytest.raises(fedsim.InputError, match="would have no effect"):
        run("strategy=pooled", setting)


@pytest.mark.parametrize(
    "words",
    [
        "strategy=qagg strategy.lr=0.01",
        "strategy=pooled strategy.batch_size=10",
        "strategy=local model=mlp strategy.ridge=0.5",
        "strategy=finetune strategy.ridge=0.5",
        "strategy=finetune strategy.folds=3",
        "strategy=qagg strategy.kernel=quadratic strategy.D=9",
        "strategy.components=2 strategy.max_components=3",
        "strategy.starts=1 strategy.patience=5",
        "strategy.start_radius=0.2 strategy.starts=3",
        "privacy=gaussian privacy.bands=3",
    ],
)
def test_a_key_that_the_run_would_not_read_is_refused(run, words):
    key = words.split()[-1].partition("=")[0]
    with pytest.raises(fedsim.InputError, match=f"{key} would have no effect, as"):
        run("data=mixture data.clients=6", words)


@pytest.mark.parametrize("method", ["local", "pooled", "pooled model=mlp"])
def test_a_baseline_that_takes_all_rows_refuses_sampling(run, method):
    with pytest.raises(fedsim.InputError, match="participation would have no effect, as"):
        run(f"data=mixture data.clients=20 strategy={method} participation=uniform")


def test_a_comparison_may_share_a_key_that_only_some_methods_read(tmp_path):
    words = "data=concept_shift data.clients=4 strategy=pooled,fedavg strategy.lr=0.01 rounds=2"
    assert len(fedsim.compare([*words.split(), "seed=0", f"out={tmp_path / 'all'}"])) >= 2


def test_a_schedule_cannot_be_stretched(run, words):
    with pytest.raises(fedsim.InputError, match="can't be extended"):
        resume(run(words, "strategy.local.schedule=cosine").folder, ["rounds=3"])


@dataclass
class OlderClient(fedsim.Client):
    """It has the keys that FedAvg's client had before there were local optimisers."""

    lr: float
    epochs: int
    batch_size: int
    shuffle: bool
    mu: float = 0.0

    def train(self, request, cohort):
        changes, _ = self.trainer.sgd(request["parameters"], cohort, self)
        return fedsim.Reply({"update": cohort.sizes @ changes, "weight": cohort.sizes.sum()})


def test_a_client_without_local_settings_runs_unless_it_is_given_some(run, words):
    own = f"strategy.client._target_={__name__}.OlderClient"
    assert_same_model(run(words, own), run(words), 1e-6)
    with pytest.raises(fedsim.InputError, match=r"no setting strategy\.local"):
        run(words, own, "strategy.local.momentum=0.5")
