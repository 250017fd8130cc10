"""Models that a user writes in a file of her own, against R's glm, glm.nb, survreg and coxph."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import fedsim
from fedsim.comparisons.store import code_digests
from fedsim.config.checking import load_config
from fedsim.engine.experiment import resume
from fedsim.stats import cox
from tests.support.secure import SITES, assert_only_masks, make_cluster
from tests.support.sites import Wire, configure

MANUAL = (Path(__file__).parents[2] / "docs/guides/regression.md").read_text()
PROBIT = re.search(r"In `probit.py`:\n\n```python\n(.*?)```", MANUAL, re.DOTALL)[1]
OTHERS = """
import numpy as np
from scipy.special import digamma, gammaln, polygamma

import fedsim


class NegativeBinomial(fedsim.Likelihood):
    def start(self, schema):
        return {"log_size": 0.0}

    def derivatives(self, theta, rows):
        x, y, eta, k = rows.x, rows.y, rows.linear(theta), np.exp(theta[-1])
        assert (y == y.round()).all()
        m = np.exp(eta)
        value = gammaln(y + k) - gammaln(k) - gammaln(y + 1) + k * theta[-1] + y * eta
        value -= (y + k) * np.log(m + k)
        by_k = digamma(y + k) - digamma(k) + np.log(k / (m + k)) + (m - y) / (m + k)
        bend = polygamma(1, y + k) - polygamma(1, k) + 1 / k - 2 / (m + k) + (y + k) / (m + k) ** 2
        curvature = np.pad(x.T @ (x * (m * k / (m + k))[:, None]), (0, 1))
        curvature[-1, -1] = -np.sum(k * k * bend + k * by_k)
        return value.sum(), np.r_[x.T @ (k * (y - m) / (m + k)), k * by_k.sum()], curvature

    def predict(self, theta, rows):
        k = np.exp(theta[-1])
        return (k / (k + np.exp(rows.linear(theta)))) ** k  # the chance of a zero


class Exponential(fedsim.Likelihood):
    by_row = True

    def derivatives(self, theta, rows):
        eta = rows.linear(theta)
        expected = rows.time * np.exp(-eta)
        return -rows.y * eta - expected, expected - rows.y, expected

    def predict(self, theta, rows):
        return np.exp(rows.linear(theta))


class Unsummed(Exponential):
    by_row = False
"""
WITH_PROBIT = "strategy.likelihood._target_=probit.Probit"
WITH_COUNTS = "strategy.likelihood._target_=own_models.NegativeBinomial"


def patients():
    rng = np.random.default_rng(3)
    site, age, ward = np.arange(240) % 6, rng.normal(60, 10, 240).round(), rng.choice([*"pq"], 240)
    known = rng.normal(size=240).round(1) / 4
    eta = (age - 60) / 20 + (ward == "q") / 2 + site / 10 + known
    table = pd.DataFrame({"site": site, "age": age, "ward": ward, "known": known})
    table["ill"] = (eta + rng.normal(size=240) > 0.5).astype(int)
    table["visits"] = rng.negative_binomial(2, 2 / (2 + 3 * np.exp(eta)))
    return table.assign(time=np.ceil(rng.exponential(30 * np.exp(-eta))))


TABLE = patients()
X = np.column_stack([np.ones(len(TABLE)), TABLE["age"], TABLE["ward"] == "q"])
# The estimates and their errors. Those by site are HC0.
R = {
    "probit": [[-3.17527228, 0.0478815488, 0.471504488], [0.581654309, 0.00929627329, 0.172934694]],
    "by site": [
        [-3.26450474, -2.7794417, -2.79453163, -2.91160031, -2.34822012, -2.54262644, 0.0455004029],
        [
            0.600027677,
            0.569907405,
            0.571709183,
            0.589046406,
            0.57986672,
            0.573962473,
            0.00885447645,
        ],
    ],
    "counts": [
        [-1.71299862, 0.0525084038, 0.584256233, 0.574237706],
        [0.359187244, 0.00564757593, 0.112662062, 0.122735354],
    ],
    "exponential": [
        [9.25485166, -0.0853036457, -0.837926531],
        [0.602118655, 0.00916214143, 0.187166849],
    ],
    "breslow": [[0.07167616, 0.808819656], [0.0104753442, 0.203340482]],
}


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = {"probit": PROBIT, "own_models": OTHERS, "own_cox": Path(cox.__file__).read_text()}
    for name, code in files.items():
        Path(f"{name}.py").write_text(code)
        sys.modules.pop(name, None)  # the manual's own test imports one of these names

    def fit(formula, *words, table=TABLE):
        return fedsim.run([f"data.formula={formula}", "data.client=site", *words], table)

    yield fit
    for name in files:
        sys.modules.pop(name, None)


def assert_is(run, name, terms=slice(None)):
    found = run.coefficients[["estimate", "std_error"]][terms].T
    np.testing.assert_allclose(found, R[name], rtol=2e-6)


def test_the_manuals_probit_is_rs_and_predicts_and_is_scored_as_one(fit):
    assert len(PROBIT.splitlines()) < 30
    run = fit("ill ~ age + ward + offset(known)", WITH_PROBIT, "runtime.nodes=2")
    assert_is(run, "probit")
    assert not run.summary["warnings"]
    estimates, errors = np.array(R["probit"])
    np.testing.assert_allclose(run.coefficients["high"], estimates + 1.959964 * errors, rtol=1e-5)

    chances = norm.cdf(X @ estimates + TABLE["known"])
    predicted = fedsim.load(run.folder).predict(TABLE.drop(columns="ill"))
    np.testing.assert_allclose(predicted["probability_1"], chances, rtol=1e-5)
    surprise = -np.log(np.where(TABLE["ill"], chances, 1 - chances))
    assert run.summary["metrics"]["train_log_loss"] == pytest.approx(surprise.mean())
    assert run.summary["result"]["log_likelihood"] == pytest.approx(-surprise.sum())


def test_derivatives_by_row_give_site_intercepts_and_robust_errors(fit):
    run = fit("ill ~ age", WITH_PROBIT, "strategy.site_intercepts=true", "strategy.errors=robust")
    assert_is(run, "by site")
    *intercepts, slope = R["by site"][0]
    chances = norm.cdf(np.array(intercepts)[TABLE["site"]] + slope * TABLE["age"])
    np.testing.assert_allclose(run.predict(TABLE)["probability_1"], chances, rtol=1e-5)
    brier = np.square(chances - TABLE["ill"]).mean()
    assert run.summary["metrics"]["train_brier"] == pytest.approx(brier)


def test_a_level_that_separates_the_classes_is_warned_of(fit):
    table = TABLE.assign(rare=(TABLE["ill"] * (TABLE.index < 9)))
    run = fit("ill ~ age + rare", WITH_PROBIT, table=table)
    assert "separates the classes" in str(run.summary["warnings"])


def test_further_parameters_are_fitted_resumed_and_used_to_predict(fit):
    table = TABLE.assign(months=12 * TABLE["age"] + 6)
    table.to_csv("rows.csv", index=False)
    words = WITH_COUNTS, "rounds=2", "data=csv", "data.path=rows.csv"
    stopped = fit("visits ~ age + ward + months", *words, table=None)
    run = resume(stopped.folder, ["rounds=100"])
    assert list(run.coefficients["term"]) == ["intercept", "age", "ward=q", "months", "log_size"]
    assert_is(run, "counts", run.coefficients["term"] != "months")
    assert "blank: months" in str(run.summary["warnings"])

    *slopes, log_size = R["counts"][0]
    zeros = (1 + np.exp(X @ slopes - log_size)) ** -np.exp(log_size)
    np.testing.assert_allclose(run.predict(table)["prediction"], zeros, rtol=1e-5)
    mse = np.square(zeros - table["visits"]).mean()
    assert run.summary["metrics"]["train_mse"] == pytest.approx(mse)


def test_a_survival_model_and_a_copy_of_coxs(fit):
    formula = "Surv(time, ill) ~ age + ward"
    run = fit(formula, "strategy.likelihood._target_=own_models.Exponential")
    assert_is(run, "exponential")
    mean = np.exp(X @ R["exponential"][0])
    np.testing.assert_allclose(run.predict(TABLE)["prediction"], mean, rtol=1e-5)

    copy = "strategy.likelihood._target_=own_cox.PartialLikelihood"
    run = fit(formula, copy, "strategy.likelihood.ties=breslow")
    assert_is(run, "breslow")
    hazard = np.exp((X - X.mean(axis=0))[:, 1:] @ R["breslow"][0])
    np.testing.assert_allclose(run.predict(TABLE)["prediction"], hazard, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "words", "message"),
    [
        ("ill ~ age", ["strategy.likelihood=probit.Probit"], r"_target_=probit\.Probit"),
        ("ill ~ age", ["strategy.likelihood._target_=builtins.dict"], "must name a subclass"),
        ("ill ~ age", [WITH_PROBIT, "strategy.family=poisson"], "Give one"),
        ("ill ~ age", [WITH_PROBIT, "strategy.likelihood.link=log"], "no setting"),
        ("visits ~ age", [WITH_COUNTS, "strategy.errors=robust"], "by_row = True"),
        ("visits ~ age + (1 | site)", [WITH_COUNTS], "no setting strategy.likelihood"),
        ("Surv(time, ill) ~ age", ["strategy.likelihood._target_=own_models.Unsummed"], "by_row"),
        (
            "ill ~ age",
            [WITH_PROBIT, "privacy=gaussian", "data.public={age:{low:0,high:99},ill:[0,1]}"],
            "no bound on the derivatives",
        ),
    ],
)
def test_refusals(fit, formula, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        fit(formula, *words)


def test_its_file_needs_trust_elsewhere_and_a_comparison_sees_an_edit(fit, tmp_path, monkeypatch):
    folder = fit("ill ~ age", WITH_PROBIT).folder.absolute()
    config = load_config(["strategy=glm", WITH_PROBIT])
    before = code_digests(config)
    Path("probit.py").write_text(PROBIT + "\nEDITED = True\n")
    assert code_digests(config) != before

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    with pytest.raises(fedsim.InputError, match="needs your trust"):
        fedsim.load(folder).predict(TABLE)
    assert len(fedsim.load(folder, trust=["probit"]).predict(TABLE)) == len(TABLE)


@pytest.mark.slow
def test_it_runs_under_secure_sums_at_sites_that_list_its_module(fit, tmp_path, monkeypatch):
    cluster, heard = make_cluster(tmp_path), []

    class Listening(Wire):
        def deliver(self, site, content):
            heard.append(super().deliver(site, content))
            return heard[-1]

    wire = Listening(cluster).plug_in(monkeypatch)
    words = ["data=csv", "data.client=clinic", "data.formula=event ~ x + z", WITH_PROBIT]
    secure = [*words, "runtime=flower", f"runtime.cluster={cluster.folder}", "runtime.secure=true"]
    with pytest.raises(fedsim.InputError, match=r"add probit to\s+`modules`"):
        fedsim.run(secure)
    for site in SITES:
        configure(cluster.bundle(site), modules=["probit"])
        wire.restart(site)
    heard.clear()
    found, plain = fedsim.run(secure), fedsim.run([*words, "data.path=files"])
    assert_only_masks(heard)
    pd.testing.assert_frame_equal(found.coefficients, plain.coefficients, rtol=1e-6)
    losses = [run.summary["metrics"]["train_log_loss"] for run in (found, plain)]
    assert losses[0] == pytest.approx(losses[1])
