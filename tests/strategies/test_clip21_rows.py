"""Clip21-SGD2M and its baselines where rows are protected."""

from types import SimpleNamespace

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from scipy import special

import fedsim
from fedsim.aggregation.private import NoiseByClient, Protection
from fedsim.audit.attack import audit
from fedsim.engine.experiment import resume
from fedsim.method import client
from fedsim.method.gradient_client import RowGradientClient
from fedsim.privacy.mechanism import Mechanism, NoiseStream
from fedsim.privacy.plan import STORED_KEYS, Plan
from tests.support.helpers import (
    PUBLIC,
    connected,
    save,
    scale_noise,
    tensors,
    unequal_table,
)
from tests.support.rounds import crashed

ROWS = "privacy.unit=example evaluate_every=0"
SMALL = f"data=mixture data.clients=5 rounds=8 strategy=clip21_sgd2m {ROWS}"


@pytest.fixture
def given(monkeypatch):
    """The noisy mean gradients that the method is given, by round."""
    seen, after_noise = {}, RowGradientClient.after_noise

    def watched(self, gradients, cohort):
        seen.setdefault(cohort.round, []).append(gradients.copy())
        return after_noise(self, gradients, cohort)

    monkeypatch.setattr(RowGradientClient, "after_noise", watched)
    return seen


def shortened(rows, bound):
    return rows * bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "beta", "beta_hat"),
    [
        ("clip21_sgd2m strategy.beta=0.3 strategy.beta_hat=0.7", 0.3, 0.7),
        ("clip21_sgd", 1, 1),
        ("clip_sgd", None, None),
    ],
)
def test_the_noise_comes_between_the_rows_and_the_step(
    run, tmp_path, monkeypatch, method, beta, beta_hat
):
    monkeypatch.setattr(NoiseStream, "at", lambda self, step: np.sin(1 + self._owner + 5 * step))
    monkeypatch.setattr(client, "COHORT_NUMBERS", 7 * 12)  # so a client's rows span chunks
    table = unequal_table(clients=4, classes=3)
    words = save(table, tmp_path), f"strategy={method} privacy=gaussian participation=all {ROWS}"
    words += ("rounds=4 model=linear strategy.lr=0.5 strategy.clip=0.2 strategy.row_clip=0.8",)
    words += ("privacy.noise_source=seed",)

    x = table[["a", "b", "c"]]
    x, y = ((x - x.mean()) / x.std(ddof=0)).to_numpy(), pd.get_dummies(table["y"]).to_numpy()
    members = pd.get_dummies(table["site"]).to_numpy(float).T
    theta, v, g = np.zeros(12), 0, 0
    for step in range(4):
        errors = special.softmax(x @ theta[:9].reshape(3, 3).T + theta[9:], axis=1) - y
        by_row = np.c_[(errors[:, :, None] * x[:, None]).reshape(-1, 9), errors]
        noisy = members @ shortened(by_row, 0.8) + np.sin(1 + np.arange(4) + 5 * step)[:, None]
        gradients = noisy / members.sum(axis=1, keepdims=True)
        if beta is None:
            g = shortened(gradients, 0.2)
        else:
            v = (1 - beta) * v + beta * gradients
            g = g + beta_hat * shortened(v - g, 0.2)
        theta = theta - 0.5 * g.mean(axis=0)
    model = connected(*words).federation.model
    np.testing.assert_allclose(model.from_tensors(tensors(run(*words))), theta, atol=1e-5)


@pytest.mark.slow
def test_one_row_moves_only_its_own_clients_sum_and_by_at_most_the_row_clip(run, tmp_path, given):
    table = pd.DataFrame({"site": [0, 1, 1], "a": [1.0, -2, 3], "y": [5.0, 1, 2]})
    words = f"strategy=clip21_sgd2m strategy.row_clip=0.5 privacy=gaussian {ROWS} rounds=1"
    words += " participation=all data.public={a:{center:0,scale:1},y:{center:0,scale:1}}"
    words += " privacy.noise_source=seed"

    def sums(row, target):
        run(save(table.assign(y=table["y"].mask(table.index == row, target)), tmp_path), words)
        return given.pop(1)[0] * [[1], [2]]

    for row, owner in enumerate(table["site"]):
        # The model starts at zero, so a row whose target is zero has no gradient.
        moved = np.linalg.norm(sums(row, 1e6) - sums(row, 0), axis=1)
        assert moved[owner] == pytest.approx(0.5, abs=1e-4) and moved[1 - owner] == 0


@pytest.mark.slow
def test_each_client_adds_the_whole_noise_also_with_no_row_in_the_batch(run, tmp_path, given):
    table = unequal_table(clients=3)
    privacy = run(
        save(table, tmp_path),
        f"strategy=clip21_sgd2m strategy.row_clip=0.5 {ROWS} rounds=5",
        "privacy=gaussian privacy.noise_source=entropy participation=poisson",
        "participation.per_round=4 model._target_=tests.support.modules.Inert",
        f"{PUBLIC} privacy.score_share=0",
    ).summary["privacy"]
    rate, sigma = 4 / len(table), privacy["noise_multiplier"]
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    epsilon = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(step, 5)
    assert 3.9 < epsilon.get_epsilon(1e-5) <= 4
    assert (privacy["unit"], privacy["trust"], privacy["clip"]) == ("example", "local", 0.5)

    expected = rate * table.groupby("site").size().to_numpy()[:, None]
    z = np.concatenate([means * expected / (0.5 * sigma) for (means,) in given.values()])
    np.testing.assert_allclose(z @ z.T / z.shape[1], np.eye(15), atol=0.045)


@pytest.mark.slow
def test_a_resumed_round_works_on_the_stored_sums(tmp_path, monkeypatch, given):
    words = f"{SMALL} privacy=bisr privacy.bands=3 privacy.noise_source=entropy"
    folder = crashed(tmp_path / "crashed", words, monkeypatch, saved_after=4)
    monkeypatch.setattr("fedsim.privacy.clipping.factors", lambda lengths, bound: 0 * lengths)
    resume(folder)
    for round_ in (5, 6, 7):
        np.testing.assert_array_equal(*given[round_])


@pytest.mark.slow
def test_central_trust_becomes_local_and_the_run_says_so(run, capsys):
    assert run(SMALL, "privacy=gaussian rounds=1").summary["privacy"]["trust"] == "local"
    assert "trust is always local" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("privacy.trust=distributed", "shares of the noise wouldn't add up"),
        ("strategy.batch_size=8", "participation.per_round"),
        ("privacy.unit=client strategy.row_clip=1", "no setting strategy.row_clip"),
    ],
)
def test_refusals(run, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(SMALL, "privacy=gaussian", words)


def test_a_node_refuses_a_plan_with_only_a_share_of_the_noise(tmp_path):
    stored = dict.fromkeys(STORED_KEYS, 1) | {"unit": "example", "trust": "distributed"}
    mechanism = Mechanism(
        Plan.from_stored(stored | {"sites": 3, "colluders": 1}), 0, tmp_path, True
    )
    model = SimpleNamespace(trainable=1, size=1)
    with pytest.raises(fedsim.RunError, match="under local trust"):
        NoiseByClient(Protection(mechanism, None), model, 0, None, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "strategy=clip21_sgd2m privacy=bisr",
        "strategy=clip_sgd privacy=gaussian participation=poisson",
    ],
)
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, setting):
    words = [*setting.split(), "privacy.unit=example"]
    assert audit(words, trials=1000).passed
    scale_noise(monkeypatch, 0.25)
    assert not audit(words, trials=1000).passed
