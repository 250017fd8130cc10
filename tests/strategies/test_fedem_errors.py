"""EM's default errors, where clients differ within their group."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

import fedsim
from fedsim.cli import main
from tests.support.helpers import connected, save

FIT = "strategy=fedem strategy.starts=4 evaluate_every=0 strategy.components="
BLANKS = ["std_error", "p_value", "low", "high"]


def generated(seed, clients, rows, gap, spread, groups=2, family="gaussian"):
    """The groups' intercepts are `gap` apart. Clients' own vary by `spread`, and slopes by half."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(clients), rng.integers(rows // 2, 3 * rows // 2 + 1, clients))
    level = gap * (np.arange(clients) % groups - (groups - 1) / 2) + rng.normal(0, spread, clients)
    x = rng.normal(size=len(site))
    eta = level[site] + rng.normal(0.5, spread / 2, clients)[site] * x
    y = rng.normal(eta) if family == "gaussian" else rng.binomial(1, expit(eta))
    return pd.DataFrame({"site": site, "x": x, "y": y})


def fitted(table, groups, folder, words=""):
    """coefficients.csv, with the groups in the order of their intercepts."""
    method = connected(save(table, folder), f"{FIT}{groups} {words}")
    state = method.initial_state()
    while not method.finished(state):
        state = method.update(state, method.federation.ask(method.request(state)))
    found = method.report(state).files["coefficients.csv"]
    levels = found.groupby("component")["estimate"].transform("first")
    return found.iloc[np.argsort(levels, kind="stable")]


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_one_groups_errors_are_the_clustered_ones_of_a_glm(run, tmp_path, family):
    table = generated(0, 30, 60, 0, 1.5, family=family).groupby("site").head(30)
    found = run(save(table, tmp_path), f"{FIT}1 runtime.nodes=2").coefficients
    kind = sm.families.Gaussian() if family == "gaussian" else sm.families.Binomial()
    how = {"groups": table["site"], "use_correction": False}
    glm = sm.GLM(table["y"], sm.add_constant(table["x"]), kind)
    errors = glm.fit(cov_type="cluster", cov_kwds=how).bse * np.sqrt(30 / 29)
    np.testing.assert_allclose(found["std_error"], errors, rtol=2e-3)
    quantiles = (found["high"] - found["estimate"]) / found["std_error"]
    np.testing.assert_allclose(quantiles, stats.t.ppf(0.975, 29), rtol=0.01)


def test_clients_that_agree_by_chance_shrink_no_error(run, tmp_path):
    one = generated(0, 1, 100, 0, 0)
    table = pd.concat([one.assign(site=site, y=one["y"] + site / 1e5) for site in range(4)])
    found = run(save(table, tmp_path), f"{FIT}1").coefficients
    plain = sm.OLS(table["y"], sm.add_constant(table["x"])).fit()
    np.testing.assert_allclose(
        found["std_error"], plain.bse * np.sqrt(1 - 2 / len(table)), rtol=1e-4
    )


@pytest.mark.slow
def test_slices_of_one_spread_get_no_errors(run, tmp_path, capsys):
    fit = run(save(generated(0, 100, 20, 0, 1), tmp_path), f"{FIT}3")
    assert fit.coefficients[BLANKS].isna().all(axis=None)
    assert pd.read_csv(fit.folder / "covariance.csv", index_col="term").isna().all(axis=None)
    assert "slices of one spread" in " ".join(capsys.readouterr().out.split())
    assert main(["report", str(fit.folder)]) == 0
    assert "slices of one spread" in (fit.folder / "report.html").read_text()


def test_what_rests_on_one_client_gets_no_error(run, tmp_path):
    table = generated(0, 12, 40, 0, 0).assign(ward=lambda rows: 1.0 * (rows["site"] == 1))
    table.loc[table["site"] == 0, "y"] += 50
    found = run(save(table, tmp_path), f"{FIT}2").coefficients
    assert found.dropna()[["component", "term"]].to_numpy().tolist() == [[1, "intercept"], [1, "x"]]


@pytest.mark.parametrize(
    ("words", "cause"), [("data.missing=impute", "filled"), ("data.missing=drop rounds=1", "conv")]
)
def test_filled_cells_and_unfinished_fits_get_no_errors(run, tmp_path, words, cause):
    table = generated(0, 40, 20, 3, 0)
    table.loc[::7, "x"] = np.nan
    fit = run(save(table, tmp_path), f"{FIT}2", words)
    assert fit.coefficients[BLANKS].isna().all(axis=None)
    assert cause in fit.summary["result"]["note"]
    assert ("converged" in fit.coefficients) == (cause == "conv")
    complete = run(save(table, tmp_path), f"{FIT}2 data.missing=drop")
    assert complete.coefficients[BLANKS].notna().all(axis=None)


def test_private_em_refuses_a_choice_of_errors(run):
    with pytest.raises(fedsim.InputError, match="no standard errors"):
        run("data=mixture privacy=gaussian privacy.epsilon=4", f"{FIT}2 strategy.errors=model")


def coverage(seeds, folder, clients, rows, gap, spread, groups=2, family="gaussian", words=""):
    """The share of intervals that are given, and of those that hold the fit to 6,000 clients."""
    shape = rows, gap, spread, groups, family
    truth = fitted(generated(10**6, 6000, *shape), groups, folder)["estimate"].to_numpy()
    fits = [fitted(generated(seed, clients, *shape), groups, folder, words) for seed in seeds]
    low, high = (np.array([fit[end] for fit in fits]) for end in ("low", "high"))
    given = np.isfinite(low)
    return given.mean(), ((low <= truth) & (truth <= high)).sum() / max(given.sum(), 1)


@pytest.mark.slow
def test_intervals_cover_where_few_clients_differ_within_their_groups(tmp_path):
    given, covered = coverage(range(25), tmp_path, clients=12, rows=30, gap=6, spread=0.5)
    assert given > 0.9
    assert covered > 0.9
