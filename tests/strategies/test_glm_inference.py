"""Families, intervals and the kinds of error, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

import fedsim
from fedsim.cli import main
from tests.support.helpers import save

ORACLES = {
    "gaussian": families.Gaussian,
    "binomial": families.Binomial,
    "poisson": families.Poisson,
}


def generated(family, seed=0, clients=8, rows=400, apart=0.0):
    rng = np.random.default_rng(seed)
    site = np.sort(rng.integers(clients, size=rows))
    table = pd.DataFrame({"site": site, "a": rng.normal(3, 2, rows), "b": rng.random(rows)})
    eta = 0.3 * table["a"] - table["b"] + rng.normal(0, apart, clients)[site]
    draws = {
        "gaussian": 5 * rng.normal(eta),
        "binomial": rng.binomial(1, special.expit(eta)),
        "poisson": rng.poisson(np.exp(eta + 1)),
    }
    return table.assign(y=draws[family])


def oracle(table, x, family, errors="model", offset=None):
    """The fit, and its covariance."""
    model = GLM(table["y"], np.asarray(x, float), ORACLES[family](), offset=offset)
    clusters = {"groups": table["site"], "use_correction": False}
    kind, options = {"robust": ("HC0", None), "cluster": ("cluster", clusters)}.get(
        errors, ("nonrobust", None)
    )
    fit = model.fit(tol=1e-13, cov_type=kind, cov_kwds=options)
    clients = table["site"].nunique()
    return fit, fit.cov_params().to_numpy() * (clients / (clients - 1) if kind == "cluster" else 1)


def covariance(result):
    return pd.read_csv(result.folder / "covariance.csv", index_col="term")


@pytest.mark.parametrize("errors", ["model", "robust", "cluster"])
@pytest.mark.parametrize("family", ORACLES)
@pytest.mark.slow
def test_each_family_and_kind_of_error_is_that_of_the_pooled_rows(run, tmp_path, family, errors):
    table = generated(family, apart=0.3)
    words = f"strategy=glm strategy.family={family} strategy.errors={errors} runtime.nodes=3"
    result = run(save(table, tmp_path), words)
    fit, expected = oracle(table, np.c_[np.ones(400), table[["a", "b"]]], family, errors)
    found = result.coefficients
    np.testing.assert_allclose(found["estimate"], fit.params, rtol=1e-7)
    np.testing.assert_allclose(covariance(result), expected, rtol=1e-6)
    degrees = 7 if errors == "cluster" else 397 if family == "gaussian" else np.inf
    interval = stats.t.interval(0.95, degrees, fit.params, np.sqrt(np.diag(expected)))
    np.testing.assert_allclose(found[["low", "high"]].T, interval, rtol=1e-6)
    assert result.summary["result"]["log_likelihood"] == pytest.approx(fit.llf)
    assert result.summary["result"]["deviance"] == pytest.approx(fit.deviance)
    assert ("only 8 clients" in str(result.summary["warnings"])) == (errors == "cluster")


@pytest.mark.slow
@pytest.mark.parametrize("errors", ["model", "robust", "cluster"])
def test_counts_with_site_intercepts_are_fitted_scored_and_predicted(run, tmp_path, errors):
    table = generated("poisson", apart=0.5)
    words = f"strategy.family=poisson strategy.errors={errors} strategy.site_intercepts=true"
    result = run(save(table, tmp_path), "strategy=glm runtime.nodes=2", words)
    x = np.c_[pd.get_dummies(table["site"]), table[["a", "b"]]]
    fit, expected = oracle(table, x, "poisson", errors)
    if errors == "cluster":  # one client says nothing of how its intercept varies
        expected[:8] = expected[:, :8] = np.nan
    np.testing.assert_allclose(covariance(result), expected, rtol=1e-6)
    np.testing.assert_allclose(result.coefficients["std_error"] ** 2, np.diag(expected), rtol=1e-6)
    np.testing.assert_allclose(result.coefficients["rate_ratio"], np.exp(fit.params), rtol=1e-7)
    np.testing.assert_allclose(result.predict(table)["prediction"], fit.mu, rtol=1e-6)
    metrics = result.summary["metrics"]
    assert metrics["train_mse"] == pytest.approx(np.mean((table["y"] - fit.mu) ** 2))
    assert metrics["constant_train_mse"] == pytest.approx(table["y"].var(ddof=0))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_zeros_and_ones_may_be_fitted_as_numbers(run, tmp_path, family):
    table = generated("binomial")
    result = run(save(table, tmp_path), f"strategy=glm strategy.family={family}")
    fit, _ = oracle(table, np.c_[np.ones(400), table[["a", "b"]]], family)
    np.testing.assert_allclose(result.coefficients["std_error"], fit.bse, rtol=1e-6)
    np.testing.assert_allclose(result.predict(table)["prediction"], fit.mu, rtol=1e-6)
    assert result.summary["metrics"]["constant_train_mse"] == pytest.approx(table["y"].var(ddof=0))


def test_huge_counts_take_few_rounds_and_are_found_overdispersed(run, tmp_path):
    table = generated("poisson").eval("y = y * 1000000007")
    result = run(save(table, tmp_path), "strategy=glm strategy.family=poisson")
    fit, _ = oracle(table, np.c_[np.ones(400), table[["a", "b"]]], "poisson")
    np.testing.assert_allclose(result.coefficients["estimate"], fit.params, rtol=1e-7)
    assert result.summary["rounds"] < 10
    assert "strategy.errors=robust" in str(result.summary["warnings"])


def test_a_level_with_only_zeros_is_reported(run, tmp_path):
    table = generated("poisson").assign(kind=["p", "q"] * 200)
    table.loc[table["kind"] == "q", "y"] = 0
    summary = run(save(table, tmp_path), "strategy=glm strategy.family=poisson").summary
    (warning,) = summary["warnings"]
    assert warning.startswith("200 rows are fitted with certainty")


def test_an_unidentified_term_is_blank(run, tmp_path):
    table = generated("poisson").assign(same=4.0)
    result = run(save(table, tmp_path), "strategy=glm strategy.family=poisson")
    found = result.coefficients.set_index("term")
    assert found.loc["same"].isna().all() and found.loc[["a", "b"]].notna().all(axis=None)
    assert covariance(result)["same"].isna().all()
    assert result.summary["result"]["coefficients"]["same"] is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ORACLES)
@pytest.mark.parametrize("apart", [0, 1])
def test_clients_that_differ_get_a_warning(run, tmp_path, family, apart):
    words = save(generated(family, apart=apart), tmp_path)
    warnings = run(words, f"strategy=glm strategy.family={family}").summary["warnings"]
    assert ("differ more than chance" in str(warnings)) == bool(apart)


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ("y = y + 0.5", "strategy.family=poisson", "not whole in 400"),
        ("y = -y - 1", "strategy.family=poisson", "negative"),
        ("y = y", "strategy.family=binomial", "needs two classes"),
        ("y = y", "strategy.family=gamma", "poisson"),
        ("site = 0", "strategy.errors=cluster", "several clients"),
    ],
)
def test_what_does_not_suit_the_rows_is_refused(run, tmp_path, change, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(save(generated("poisson").eval(change), tmp_path), "strategy=glm", words)


def test_counts_resume_after_their_first_round(run, tmp_path):
    words = save(generated("poisson"), tmp_path), "strategy=glm strategy.family=poisson"
    whole, stopped = run(*words), run(*words, "rounds=1")
    assert main(["resume", str(stopped.folder), "rounds=100"]) == 0
    assert fedsim.load(stopped.folder).coefficients.equals(whole.coefficients)
