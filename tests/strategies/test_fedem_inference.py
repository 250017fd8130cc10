"""Mixtures of every family, against the pooled likelihood and its numerical Hessian."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, softmax
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import fedsim
from fedsim.engine.experiment import resume
from tests.support.helpers import connected, save

TRUTH = np.array([[-0.5, 0.5, -0.4], [0.6, -0.1, 0.3]])  # intercept, a, b
FAMILIES = ["gaussian", "binomial", "poisson"]
TWO = "strategy=fedem strategy.components=2 strategy.starts=4 evaluate_every=0"


def generated(family, seed=0, clients=60, rows=12):
    """Two overlapping groups, with 40% and 60% of the clients."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(clients), rng.integers(1, 2 * rows, clients))
    group = (rng.random(clients) < 0.6).astype(int)[site]
    a, b = rng.normal(1, 1.5, len(site)), rng.integers(0, 2, len(site))
    eta = TRUTH[group, 0] + TRUTH[group, 1] * a + TRUTH[group, 2] * b
    y = {
        "gaussian": rng.normal(eta, 1 + group / 2),
        "binomial": rng.binomial(1, expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
    }[family]
    return pd.DataFrame({"site": site, "a": a, "b": b, "y": y})


def joint(table, family, point):
    """log π_k p(client's rows | k), at two groups' coefficients, log-odds and log σ."""
    eta = np.column_stack([np.ones(len(table)), table["a"], table["b"]]) @ point[:6].reshape(2, 3).T
    y = table[["y"]].to_numpy()
    if family == "gaussian":
        by_row = stats.norm.logpdf(y, eta, np.exp(point[7:]))
    elif family == "binomial":
        by_row = stats.bernoulli.logpmf(y, expit(eta))
    else:
        by_row = stats.poisson.logpmf(y, np.exp(eta))
    by_client = np.column_stack([np.bincount(table["site"], column) for column in by_row.T])
    return by_client + np.log(softmax([point[6], 0]))


def point_of(fit):
    first, second = components = fit.summary["result"]["components"]
    sigmas = [c["sigma"] for c in components if "sigma" in c]
    odds = first["weight"] / second["weight"]
    return np.r_[fit.coefficients["estimate"], np.log([odds, *sigmas])]


@pytest.mark.parametrize(
    ("family", "fixed"),
    [
        *((family, "") for family in FAMILIES),
        ("gaussian", "sigma=1.2 strategy.learn_weights=false"),
    ],
)
@pytest.mark.slow
def test_errors_come_from_the_pooled_likelihood(run, tmp_path, family, fixed):
    table = generated(family)
    words = f"strategy.family={family} runtime.nodes=2 {fixed and 'strategy.' + fixed}"
    fit = run(save(table, tmp_path), TWO, words, "strategy.errors=model")
    result, point = fit.summary["result"], point_of(fit)
    free = 6 if fixed else len(point)

    def level(values):
        return logsumexp(joint(table, family, np.r_[values, point[free:]]), axis=1).sum()

    expected = np.linalg.inv(-approx_hess(point[:free], level, 1e-4))[:6, :6]
    covariance = pd.read_csv(fit.folder / "covariance.csv", index_col="term")
    assert list(covariance)[2:4] == ["b[1]", "intercept[2]"]
    np.testing.assert_allclose(covariance, expected, atol=1e-6)
    found, errors = fit.coefficients, np.sqrt(np.diag(expected))
    assert list(found)[:4] == ["component", "term", "estimate", "std_error"]
    np.testing.assert_allclose(found["high"] - found["estimate"], 1.959964 * errors, rtol=1e-4)
    assert np.abs(approx_fprime(point[:free], level, centered=True)).max() < 0.02

    penalty = free * np.log(len(table))
    assert result["log_likelihood"] == pytest.approx(level(point[:free]))
    assert result["bic"] == pytest.approx(penalty - 2 * level(point[:free]))
    assert result["icl"] == pytest.approx(penalty - 2 * joint(table, family, point).max(1).sum())


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 5), marks=pytest.mark.slow)])
def test_the_binomial_mixture_matches_flexmix(run, real_data, seeds):
    folder = real_data / "reference"
    fits = json.loads((folder / "values.json").read_text())["fits"]
    expected = fits["mixture_binomial_contraception"]
    for seed in seeds:
        fit = run(
            f"data=csv data.path={folder / expected['file']} data.client=district data.target=use",
            f"data.features=[age,urban] data.test_fraction=0 strategy.components=2 seed={seed}",
            "strategy.errors=model",
        )
        result, found = fit.summary["result"], fit.coefficients.iloc[[3, 4, 5, 0, 1, 2]]
        np.testing.assert_allclose(found["estimate"], [*expected["estimate"].values()], rtol=1e-3)
        np.testing.assert_allclose(found["std_error"], [*expected["se"].values()], rtol=1e-3)
        assert result["components"][1]["weight"] == pytest.approx(
            expected["weights"]["comp1"], 1e-3
        )
        assert result["log_likelihood"] == pytest.approx(expected["logLik"], abs=1e-3)
        assert result["bic"] == pytest.approx(expected["BIC"], abs=1e-3)


@pytest.mark.parametrize("family", ["gaussian", pytest.param("binomial", marks=pytest.mark.slow)])
def test_only_collinear_terms_lack_errors(run, tmp_path, family):
    table = generated(family)
    plain = run(save(table, tmp_path), TWO).coefficients.query("term == 'b'")
    fit = run(save(table.assign(twin=2 * table["a"]), tmp_path), TWO)
    blank = fit.coefficients.query("std_error.isna()")
    assert list(blank["term"]) == ["a", "twin"] * 2
    assert sum("collinear" in warning for warning in fit.summary["warnings"]) == 1
    kept = fit.coefficients.query("term == 'b'")
    np.testing.assert_allclose(kept["std_error"], plain["std_error"], rtol=1e-2)


def test_a_column_that_is_constant_in_one_group_is_named(run, tmp_path):
    table = generated("gaussian").groupby("site").filter(lambda rows: rows["b"].nunique() == 2)
    far = table["site"] < 20
    table = table.assign(y=table["y"] + 1000 * far, b=table["b"].mask(far, 0))
    (warning,) = (w for w in run(save(table, tmp_path), TWO).summary["warnings"] if "b[2]" in w)
    assert "within their group" in warning and "[1]" not in warning


@pytest.mark.parametrize("family", [pytest.param("gaussian", marks=pytest.mark.slow), "poisson"])
def test_an_offset_lowers_its_columns_slope_by_one(run, tmp_path, family):
    data, words = save(generated(family), tmp_path), f"{TWO} strategy.family={family}"
    plain = run(data, words)
    formula = data.replace("data.target=y", "data.formula=y~a+b+offset(a)")
    shifted = run(formula, words)
    change = plain.coefficients["estimate"] - shifted.coefficients["estimate"]
    np.testing.assert_allclose(change, [0, 1, 0] * 2, atol=1e-3)
    scores = (fit.summary["metrics"]["train_mse"] for fit in (plain, shifted))
    assert next(scores) == pytest.approx(next(scores), rel=1e-3)


def test_counts_resume_and_are_predicted_as_counts(run, tmp_path):
    table = generated("poisson")
    words = f"{save(table, tmp_path)} {TWO} strategy.family=poisson"
    whole, stopped = run(words), run(words, "rounds=3")
    resumed = resume(stopped.folder, ["rounds=2000"])
    assert resumed.coefficients.equals(whole.coefficients)
    posterior = softmax(joint(table, "poisson", point_of(whole)), axis=1)
    eta = table.assign(one=1)[["one", "a", "b"]].to_numpy() @ point_of(whole)[:6].reshape(2, 3).T
    expected = np.vecdot(posterior[table["site"]], np.exp(eta))
    np.testing.assert_allclose(whole.predict(table)["prediction"], expected, rtol=1e-5)
    error = np.mean(np.square(table["y"] - expected))
    assert whole.summary["metrics"]["train_mse"] == pytest.approx(error, rel=1e-5)


def test_a_step_that_lowers_the_likelihood_is_halved(tmp_path):
    method = connected(save(generated("binomial"), tmp_path), "strategy.components=1")
    state = method.initial_state()
    state = method.update(state, method.federation.ask(method.request(state)))
    before = state["running.theta"] - state["running.step"]
    state |= {"running.theta": before + 50, "running.step": np.full_like(before, 50)}
    state = method.update(state, method.federation.ask(method.request(state)))
    np.testing.assert_allclose(state["running.theta"], before + 25)


def test_a_group_without_events_is_reported(run, tmp_path):
    table = generated("binomial", rows=30)
    table.loc[table["site"] < 25, "y"] = 0
    warnings = run(save(table, tmp_path), TWO).summary["warnings"]
    assert any("intercept[2]" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("binomial", "strategy.sigma=1", "for gaussian mixtures"),
        ("gaussian", "strategy.family=binomial", "needs two classes"),
        ("gaussian", "strategy.family=poisson", "needs counts"),
    ],
)
def test_refusals(run, tmp_path, family, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(save(generated(family), tmp_path), words)


def covered(family, seed, folder):
    """Whether each coefficient's interval holds the truth, or NaN."""
    data = save(generated(family, seed, clients=200), folder)
    method = connected(data, TWO, f"strategy.family={family} seed={seed}")
    state = method.initial_state()
    while not method.finished(state):
        state = method.update(state, method.federation.ask(method.request(state)))
    found = method.report(state).files["coefficients.csv"]
    orders = TRUTH.ravel(), TRUTH[::-1].ravel()
    truth = min(orders, key=lambda order: np.linalg.norm(found["estimate"] - order))
    holds = (found["low"] <= truth) & (truth <= found["high"])
    return np.where(found["low"].isna(), np.nan, holds)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_intervals_cover_the_truth(tmp_path, family):
    found = np.array([covered(family, seed, tmp_path) for seed in range(15)])
    assert 0.85 < np.nan_to_num(found).mean() < 1
