"""Cox regression against statsmodels, R's coxph, and a count of all pairs."""

import json

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.base.errors import InputError
from fedsim.engine.experiment import resume
from fedsim.report.page import report

FORMULA = "Surv(time, event) ~ age + ward"


def patients():
    """With many ties, a site of one row and a site without events."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(6), [1, 8, 60, 45, 70, 30])
    age, ward = rng.normal(60, 10, len(site)).round(-1), rng.choice(["p", "q"], len(site))
    time = np.ceil(rng.exponential((1 + site) * np.exp(3 - age / 20 - (ward == "q") / 2)))
    event = (rng.random(len(site)) < 0.7) & (site != 1)
    columns = {"site": site, "time": time, "event": event.astype(int), "age": age, "ward": ward}
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


@pytest.fixture
def fit(tmp_path):
    def fit(table, formula=FORMULA, *words):
        folder = tmp_path / str(len(list(tmp_path.glob("*.csv"))))
        table.to_csv(f"{folder}.csv", index=False)
        data = ["data=csv", f"data.path={folder}.csv", "data.client=site"]
        return fedsim.run(
            [*data, "strategy=cox", f"data.formula={formula}", f"out={folder}", *words]
        )

    return fit


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_ties_and_offsets_match_statsmodels(fit, ties):
    from statsmodels.duration.hazard_regression import PHReg

    table = patients().assign(known=lambda t: np.sin(np.arange(len(t))))
    run = fit(table, f"{FORMULA} + offset(known)", f"strategy.ties={ties}", "runtime.nodes=3")
    x = np.column_stack([table["age"], table["ward"] == "q"])
    given = {name: table[name].to_numpy() for name in table}
    expected = PHReg(
        given["time"], x, given["event"], strata=given["site"], offset=given["known"], ties=ties
    ).fit()
    found = run.coefficients
    assert list(found["term"]) == ["age", "ward=q"]
    np.testing.assert_allclose(found["hazard_ratio"], np.exp(expected.params), rtol=1e-7)
    np.testing.assert_allclose(found[["low", "high"]], expected.conf_int(), rtol=1e-6)
    covariance = pd.read_csv(run.folder / "covariance.csv", index_col="term")
    np.testing.assert_allclose(covariance, expected.cov_params(), rtol=1e-6)
    assert run.summary["result"]["log_likelihood"] == pytest.approx(expected.llf, rel=1e-10)

    predicted = run.predict(table.drop(columns=["time", "event"]))
    assert list(predicted) == ["client", "prediction"]
    hazard = np.exp((x - x.mean(axis=0)) @ expected.params + given["known"])
    np.testing.assert_allclose(predicted["prediction"], hazard, rtol=1e-6)


def test_concordance_counts_the_pairs_within_sites_and_replaces_the_usual_scores(fit):
    table = patients()
    run = fit(table)
    table["risk"] = run.predict(table)["prediction"].round(9)
    pairs = table[table["event"] == 1].merge(table, on="site")
    later = pairs["time_y"] - pairs["time_x"]
    pairs = pairs[(later > 0) | ((later == 0) & (pairs["event_y"] == 0))]
    expected = (np.sign(pairs["risk_x"] - pairs["risk_y"]).mean() + 1) / 2
    assert run.summary["result"]["concordance"] == pytest.approx(expected, rel=1e-12)

    held = fit(table, FORMULA, "data.test_fraction=0.3")
    assert 0.5 < held.summary["result"]["test_concordance"] < 1
    for each in (run, held):
        told = json.dumps(each.summary) + str([*each.history, *each.clients])
        assert not any(score in told for score in ("accuracy", "auc", "log_loss"))


@pytest.mark.slow
def test_the_page_has_the_formula_and_the_concordance(fit):
    page = report([fit(patients()).folder], None).read_text()
    assert FORMULA in page and ">result.concordance<" in page and "hazard_ratio" in page
    assert "accuracy" not in page


def test_terms_that_cannot_be_estimated_are_blank_or_warned_of(fit):
    table = patients().assign(beds=lambda t: t["site"] ** 2 / 7, months=lambda t: 12 * t["age"])
    run, plain = fit(table, f"{FORMULA} + beds + months"), fit(table)
    pd.testing.assert_frame_equal(run.coefficients[:2], plain.coefficients)
    assert run.coefficients[2:].drop(columns="term").isna().all(axis=None)
    assert any("blank: beds" in warning for warning in run.summary["warnings"])
    assert not any("infinite" in warning for warning in plain.summary["warnings"])

    spared = table.assign(event=table["event"] * (table["ward"] == "p"))
    assert any("of ward=q may really be infinite" in w for w in fit(spared).summary["warnings"])


@pytest.mark.parametrize("censored", [["living"], ["lost", "moved"]])
def test_words_for_events_must_be_named(fit, censored):
    table = patients()
    words = np.where(table["event"], "dead", np.resize(censored, len(table)))
    with pytest.raises(fedsim.InputError, match=r"Name those in data\.positive"):
        fit(table.assign(event=words))
    named = fit(table.assign(event=words), FORMULA, "data.positive=[dead]")
    assert named.coefficients.equals(fit(table).coefficients)


def test_it_resumes(fit):
    stopped = fit(patients(), FORMULA, "rounds=2")
    assert not stopped.summary["result"]["converged"]
    resumed = resume(stopped.folder, ["rounds=100"])
    pd.testing.assert_frame_equal(resumed.coefficients, fit(patients()).coefficients)


@pytest.mark.parametrize(
    ("formula", "word", "message"),
    [
        ("event ~ age", "seed=0", "Surv"),
        (f"{FORMULA} + strata(log(age))", "seed=0", "needs a plain column"),
        (FORMULA, "strategy.ties=exact", "efron"),
    ],
)
def test_refusals(fit, formula, word, message):
    with pytest.raises(InputError, match=message):
        fit(patients(), formula, word)


@pytest.mark.parametrize(("ties", "strata"), [("efron", " + strata(site)"), ("breslow", "")])
def test_lung_matches_coxph(fit, real_data, ties, strata):
    fits = json.loads((real_data / "reference/values.json").read_text())["fits"]
    expected = fits[f"cox_lung_stratified_{ties}"]
    table = pd.read_csv(real_data / "reference/lung.csv").rename(columns={"inst": "site"})
    run = fit(table, f"Surv(time, event) ~ age + sex + ph.ecog{strata}", f"strategy.ties={ties}")
    for ours, theirs in {
        "coefficients": "estimate",
        "std_errors": "se",
        "log_likelihood": "logLik",
        "null_log_likelihood": "logLik_null",
        "concordance": "concordance",
        "events": "events",
    }.items():
        assert run.summary["result"][ours] == pytest.approx(expected[theirs], rel=1e-6)
