"""Private EM: its accuracy against the truth, its bounds, its budget and what it withholds."""

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from fedsim.clients.em.private import _expected_square
from fedsim.strategies.em.private import Groups
from scipy import stats
from scipy.optimize import linear_sum_assignment

import fedsim
from fedsim.audit import canaries
from fedsim.audit.attack import audit
from fedsim.engine.experiment import resume
from fedsim.privacy import clipping
from fedsim.privacy.mechanism import Mechanism
from fedsim.stats.mixture import MOST_SQUARE, SQUARE_BOUND
from tests.support.helpers import assert_same_model

EM = "strategy=fedem privacy=gaussian privacy.epsilon=1 privacy.delta=1e-6"
MIXTURE = f"data=mixture data.rows=10 {EM} strategy.components=3"
THETA = np.array([[3.0, 0, 1], [-2, 2, 0], [0, -3, -2]])
SIGMAS, WEIGHTS = np.array([1, 0.5, 2]), np.array([0.55, 0.3, 0.15])


def unequal(clients, most_rows):
    """Clients of one row and more, and their groups' shares. x is 30 units, and y a 100th."""
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(0, np.log(most_rows), clients)).astype(int)
    client = np.repeat(np.arange(clients), sizes)
    groups, x = rng.choice(3, clients, p=WEIGHTS), rng.normal(size=(len(client), 3))
    group, shares = groups[client], np.bincount(groups) / clients
    y = np.vecdot(x, THETA[group]) + rng.normal(0, SIGMAS[group])
    return pd.DataFrame(30 * x, columns=list("abc")).assign(y=y / 100, client=client), shares


def fit(table, folder, words):
    reading = "data.client=client data.target=y data.test_fraction=0 strategy.components=3"
    return fedsim.run(f"{EM} {reading} {words} out={folder}", data=table)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "privacy.trust=local privacy.epsilon=200 rounds=8"])
def test_it_finds_the_groups_and_keeps_memberships_from_the_server(run, words):
    result = run(MIXTURE, words)
    found = result.summary["result"]
    assert found["error"] < (0.35 if "local" in words else 0.2)
    assert found["bic"] is found["log_likelihood"] is None
    assert result.coefficients[["std_error", "p_value", "low", "high"]].isna().all(axis=None)
    assert not result.clients.filter(regex="component|posterior").shape[1]
    assert b"personal" not in (result.folder / "model.safetensors").read_bytes()
    assert "own models" not in " ".join(result.summary["privacy"]["not_covered"])
    assert result.summary["metrics"]["train_mse"] < 1.15  # only own models come near σ² = 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "scales",
    [None, ("{center:0,scale:1}",) * 2, ("{low:-200,high:200}", "{low:-0.3,high:0.3}")],
    ids=["learnt", "far off", "bounds"],
)
def test_unequal_clients_groups_and_scales(tmp_path, scales):
    public = "data.public={{a:{0},b:{0},c:{0},y:{1}}}".format(*scales) if scales else ""
    words = public or "privacy.noise_source=seed"  # only a rehearsal learns exact scales
    table, shares = unequal(1500, 100)
    groups = fit(table, tmp_path / "run", words).summary["result"]["components"]
    slopes = 3000 * np.array([[each["coefficients"][name] for name in "abc"] for each in groups])
    assert np.linalg.norm(slopes - THETA, axis=1).max() < 0.3
    assert [each["weight"] for each in groups] == pytest.approx(shares, abs=0.06)
    assert [100 * each["sigma"] for each in groups] == pytest.approx(SIGMAS, rel=0.2)


@pytest.mark.slow
def test_no_client_passes_a_bound_and_the_noise_spends_the_budget(tmp_path, monkeypatch):
    table, norms, deviations = unequal(600, 40)[0], [], []
    wild = table["client"] < 60
    rng = np.random.default_rng(1)
    table.loc[wild, list("abcy")] *= 10 ** rng.uniform(-9, 9, (wild.sum(), 4))
    add, noisy = clipping.bounded_sum, Mechanism._noisy_statistic

    def watched(terms, bound):
        norms.append(np.linalg.norm(terms, axis=1).max() / bound)
        return add(terms, bound)

    def counted(mechanism, total, place, *others):
        deviations.append(mechanism.plan.statistics[place].noise_multiplier)
        return noisy(mechanism, total, place, *others)

    monkeypatch.setattr(clipping, "bounded_sum", watched)
    monkeypatch.setattr(Mechanism, "_noisy_statistic", counted)
    units = ",".join(f"{name}:{{center:0,scale:1}}" for name in "abcy")
    result = fit(table, tmp_path / "run", f"privacy.epsilon=20 data.public={{{units}}}")
    # The guard has nothing to clip, so it never distorts one part of a term for another's sake.
    assert max(norms) == pytest.approx(1)
    sigma = np.sum(np.power(deviations, -2.0)) ** -0.5
    assert dp_accounting.get_epsilon_gaussian(sigma, 1e-6) == pytest.approx(20, rel=1e-3)
    slopes = 3000 * result.coefficients["estimate"].to_numpy().reshape(3, 4)[:, 1:]
    gaps = np.linalg.norm(slopes[:, None] - THETA, axis=2)
    assert np.median(gaps[linear_sum_assignment(gaps)]) < 0.3


@pytest.mark.slow
def test_a_resume_ends_with_the_same_fit(run, tmp_path, eager_checkpoints):
    def stop(line):
        if line["round"] == 8:
            raise KeyboardInterrupt

    words = f"{MIXTURE} strategy.sigma=1 strategy.learn_weights=false"
    with pytest.raises(KeyboardInterrupt):
        fedsim.run(f"{words} out={tmp_path}/stopped", on_round=stop)
    whole, resumed = run(words), resume(tmp_path / "stopped")
    assert_same_model(whole, resumed, 1e-12)
    assert whole.summary["result"] == resumed.summary["result"]
    assert whole.summary["result"]["error"] < 0.2
    for group in whole.summary["result"]["components"]:
        assert (group["sigma"], group["weight"]) == pytest.approx((1, 1 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("trust", ["central", "local", "distributed"])
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, trust):
    monkeypatch.setattr(canaries, "CANARIES", 50)
    words = ["strategy=fedem", "strategy.components=2", "privacy=gaussian", "rounds=4"]
    words += ["participation=all", f"privacy.trust={trust}"]
    assert audit(words, trials=150).passed
    build = Mechanism.__init__

    def quieter(mechanism, *arguments):
        build(mechanism, *arguments)
        mechanism._scale /= 4

    monkeypatch.setattr(Mechanism, "__init__", quieter)
    assert not audit(words, trials=150).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy.components=auto", "strategy.components=3"),
        ("strategy.starts=4 strategy.start_radius=0.2", "strategy.starts.*start_radius.*no effect"),
        ("data.clients=300", "too few clients"),
        ("privacy.trust=local", "too few clients"),
        ("rounds=2", "4 rounds or more"),
        ("strategy.family=poisson", "only a number"),
        ("privacy=bisr", "privacy=gaussian with participation=all"),
    ],
)
def test_refusals(run, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(MIXTURE, words)


def test_the_capped_square_is_centred_and_within_its_bound():
    sizes, cap = np.array([1, 2, 10, 300]), MOST_SQUARE
    squares = stats.chi2.ppf((np.arange(4000)[:, None] + 0.5) / 4000, sizes) / sizes
    expected = _expected_square(sizes)
    assert expected == pytest.approx(np.minimum(squares, cap).mean(axis=0), abs=1e-3)
    assert np.maximum(expected, cap - expected).max() <= SQUARE_BOUND


def test_an_empty_component_goes_first_and_then_the_most_alike_are_merged():
    theta, count = np.array([[0.0], [50], [1], [9]]), np.array([100.0, 5, 300, 100])
    groups = Groups(theta, np.ones(4), count, np.ones(4)).without_one(20).without_one(20)
    assert groups.theta.ravel() == pytest.approx([0.75, 9])
    assert groups.count == pytest.approx([400, 100])
    assert groups.variance[0] == pytest.approx(1 + np.var([0, 1, 1, 1]))
