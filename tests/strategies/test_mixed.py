import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedsim
from fedsim.engine.experiment import resume
from tests.support.helpers import assert_same_model, coefficients, connected, save

SLOPES = "y~a+b+(a|client)"


def grouped(seed=0, clients=15, spread=(2.0, 0.5), rows=None):
    """Clients of 1 to 19 rows with an intercept and a slope on `a` each. `b` is a client's own."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(clients), rows or np.r_[1, rng.integers(2, 20, clients - 1)])
    a, b = rng.normal(3, 2, len(site)), rng.normal(50, 10, clients)[site]
    own = (rng.normal(size=(clients, 2)) * spread)[site]
    y = 10 + own[:, 0] + (1.5 + own[:, 1]) * a - 0.2 * b + rng.normal(size=len(site))
    return pd.DataFrame({"site": site, "a": a, "b": b, "y": y})


@pytest.fixture
def fit(run, tmp_path):
    def start(table, formula=None, *more):
        words = save(table, tmp_path)
        if formula:
            words = words.replace("data.target=y", f"data.formula={formula}")
        return run(words, "strategy=mixed", *more)

    return start


def by_statsmodels(table, fixed, random, reml):
    models = pytest.importorskip("statsmodels.regression.mixed_linear_model")
    table = table.assign(intercept=1.0)
    with warnings.catch_warnings(action="ignore"):
        model = models.MixedLM(table["y"], table[fixed], table["site"], table[random])
        return model.fit(reml=reml, method="bfgs", gtol=1e-9)


@pytest.mark.parametrize(
    ("formula", "fixed", "random", "reml"),
    [
        (None, "intercept a b", "intercept", True),
        (None, "intercept a b", "intercept", False),
        (SLOPES, "intercept a b", "intercept a", True),
        ("y~a+b+(0+a|client)", "intercept a b", "a", False),
        ("y~0+a+b+(1|client)", "a b", "intercept", True),
    ],
)
def test_it_is_the_fit_to_the_pooled_rows(fit, tmp_path, formula, fixed, random, reml):
    table, fixed, random = grouped(), fixed.split(), random.split()
    ours = fit(table, formula, f"strategy.reml={reml} runtime.nodes=3")
    theirs, result = by_statsmodels(table, fixed, random, reml), ours.summary["result"]
    assert result["converged"] and not result["singular"] and ours.summary["rounds"] <= 10
    assert result["log_likelihood"] == pytest.approx(theirs.llf, abs=1e-6)
    assert result["coefficients"] == pytest.approx(theirs.fe_params.to_dict(), rel=1e-5)
    variances = dict(zip(random, np.diag(theirs.cov_re), strict=True))
    assert result["variances"] == pytest.approx(variances | {"residual": theirs.scale}, rel=1e-4)
    predicted = ours.predict(tmp_path / "table.csv")["prediction"]
    np.testing.assert_allclose(predicted, theirs.fittedvalues, atol=1e-4)

    # statsmodels' errors allow for those of the variances, so ours are checked directly.
    x, z = (table.assign(intercept=1.0)[names].to_numpy() for names in (fixed, random))
    same = table["site"].to_numpy()[:, None] == table["site"].to_numpy()
    v = same * (z @ theirs.cov_re.to_numpy() @ z.T) + theirs.scale * np.eye(len(x))
    covariance = pd.read_csv(ours.folder / "covariance.csv", index_col="term").loc[fixed, fixed]
    np.testing.assert_allclose(covariance, np.linalg.inv(x.T @ np.linalg.solve(v, x)), rtol=1e-3)


def test_balanced_clients_get_the_exact_intervals_of_their_own_slopes(fit):
    table = grouped(clients=8, rows=6).assign(a=np.tile(np.arange(6.0), 8))
    table["y"] += table["a"] * table["site"] / 3
    found = coefficients(fit(table, "y~a+(a|client)")).loc["a"]
    exact = stats.ttest_1samp(
        [np.polyfit(t["a"], t["y"], 1)[0] for _, t in table.groupby("site")], 0
    )
    assert found["degrees_of_freedom"] == pytest.approx(7, rel=1e-5)
    assert found["p_value"] == pytest.approx(exact.pvalue, rel=1e-4)
    assert (found["low"], found["high"]) == pytest.approx(exact.confidence_interval(), rel=1e-5)


def test_a_variance_of_zero_is_an_answer(fit):
    table = grouped(spread=(0, 0), rows=5).drop(columns="b")
    table[["a", "y"]] -= table.groupby("site")[["a", "y"]].transform("mean")
    summary = fit(table).summary
    assert summary["result"]["variances"]["intercept"] == 0
    assert summary["result"]["converged"] and summary["result"]["singular"]
    assert summary["result"]["coefficients"]["a"] == pytest.approx(
        np.polyfit(table["a"], table["y"], 1)[0]
    )
    assert "estimated as zero for: intercept" in " ".join(summary["warnings"])


@pytest.mark.parametrize("spread", [(0, 0), (3, 0), (1e4, 0.5), (0.01, 300)])
def test_extreme_variances_and_units_take_few_rounds(fit, spread):
    table = grouped(1, spread=spread)
    plain = fit(table, SLOPES, "strategy.reml=false").summary
    moved = fit(table.assign(a=1e6 + 50 * table["a"]), SLOPES, "strategy.reml=false").summary
    assert plain["result"]["converged"] and max(plain["rounds"], moved["rounds"]) <= 20
    assert moved["result"]["log_likelihood"] == pytest.approx(plain["result"]["log_likelihood"])


def test_a_collinear_column_is_blank_and_changes_nothing(fit):
    table = grouped()
    plain, more = fit(table), fit(table.assign(c=2 * table["a"] + 1, d=4.0))
    assert coefficients(more).loc[["c", "d"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(coefficients(more).dropna(), coefficients(plain))
    assert more.summary["result"]["variances"] == pytest.approx(
        plain.summary["result"]["variances"]
    )


def test_an_offset_is_taken_from_the_target(fit):
    table = grouped()
    given = fit(table, "y~a+offset(b)+(1|client)")
    taken = fit(table.assign(y=table["y"] - table["b"]), "y~a+(1|client)")
    pd.testing.assert_frame_equal(coefficients(given), coefficients(taken))
    assert given.summary["metrics"]["train_mse"] == pytest.approx(
        taken.summary["metrics"]["train_mse"]
    )


def test_a_stopped_fit_says_so_and_resumes(fit):
    whole, stopped = fit(grouped()), fit(grouped(), None, "rounds=1")
    assert "had not converged" in " ".join(stopped.summary["warnings"])
    resume(stopped.folder, ["rounds=100"])
    assert_same_model(whole, fedsim.load(stopped.folder), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(y=t["site"] ** 2 / 7), "had not converged"),
        (lambda t: t.assign(b=t["site"].map("s{}".format)), "don't determine the variances"),
        (lambda t: t[t["site"] < 4], "4 clients say little"),
    ],
)
def test_warnings(fit, change, message):
    assert message in " ".join(fit(change(grouped())).summary["warnings"])


@pytest.mark.parametrize(
    ("change", "formula", "message"),
    [
        (lambda t: t.assign(y=np.resize([*"pqr"], len(t))), None, "a number or two classes"),
        (lambda t: t.assign(site=0), None, "two clients or more"),
        (lambda t: t.assign(site=t.index), None, "one with several rows"),
        (lambda t: t.assign(y=t["a"] - t["b"]), None, "give y exactly"),
        (lambda t: t.assign(b=2 * t["a"]), "y~a+b+(a+b|client)", "collinear with the others: b"),
    ],
)
def test_refusals(fit, change, formula, message):
    with pytest.raises(fedsim.InputError, match=message):
        fit(change(grouped()), formula)


@pytest.mark.parametrize(
    "name", ["sleepstudy_reml", "sleepstudy_ml", "exam_reml", "exam_ml", "exam_intercept_reml"]
)
def test_it_matches_lme4(run, real_data, name):
    r = json.loads((real_data / "reference/values.json").read_text())["fits"][f"lmer_{name}"]
    formula, client = re.match(r"lmer\((.*\|(\w+)\)),", r["call"].replace(" ", "")).groups()
    path = real_data / "reference" / r["file"]
    words = f"data=csv data.path={path} data.client={client} data.formula={formula}"
    ours = run(words, f"strategy=mixed strategy.reml={name.endswith('reml')}")
    result, table = ours.summary["result"], coefficients(ours)
    assert ours.summary["rounds"] <= 10
    np.testing.assert_allclose(table["estimate"], list(r["estimate"].values()), rtol=1e-5)
    np.testing.assert_allclose(table["std_error"], list(r["se"].values()), rtol=1e-5)
    *variances, residual = result["variances"].values()
    covariances = result["covariances"].get("intercept", {}).values()
    found = [*variances, *covariances, residual]
    np.testing.assert_allclose(found, list(r["variance"].values()), rtol=1e-4)
    assert result["log_likelihood"] == pytest.approx(r["logLik"], rel=1e-6)

    first, *effects = r["ranef_first_group"].values()
    row = pd.read_csv(path).query(f"{client} == {first}")[:1]
    own = ours.predict(row)["prediction"].item()
    shared = ours.predict(row.assign(**{client: -1}))["prediction"].item()
    z = [1, *row[list(r["ranef_first_group"])[2:]].iloc[0]]
    assert own - shared == pytest.approx(np.dot(z, effects), rel=1e-4)


@pytest.mark.slow
def test_the_intervals_cover_the_truth(tmp_path):
    covered = []
    for seed in range(200):
        words = save(grouped(seed, clients=40), tmp_path)
        words = words.replace("data.target=y", f"data.formula={SLOPES}")
        strategy = connected(words, "strategy=mixed")
        state = strategy.initial_state()
        while not strategy.finished(state):
            state = strategy.update(state, strategy.federation.ask(strategy.request(state)))
        table, truth = strategy.report(state).files["coefficients.csv"], [10, 1.5, -0.2]
        covered.append((table["low"] < truth) & (table["high"] > truth))
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.0301)
