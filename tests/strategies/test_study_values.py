"""A study's statistics against R's, from survival, lme4, MASS, nnet, sandwich and metafor."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import binom

import fedsim

pytestmark = pytest.mark.slow

CONTRACEPTION = "use ~ age + I(age^2/100) + urban + livch + (1 | site)"
HERDS = "cbind(cases, size - cases) ~ period"
DEATHS = "deaths ~ uvb + offset(log(expected))"
SPLINE = "ns(age, knots = c(-5, 5), Boundary.knots = c(-14, 20))"


@pytest.fixture
def r(real_data):
    return json.loads((real_data / "study" / "values.json").read_text())


@pytest.fixture
def fit(real_data):
    def fit(case, formula, *words):
        path = real_data / "study" / case["file"]
        given = f"data=csv data.path={path} data.client=site".split()
        return fedsim.run([*given, f"data.formula={formula}", *words])

    return fit


def in_r(term):
    return re.sub(r"^ns\(age\)", SPLINE, term.replace("=", "")).replace("intercept", "(Intercept)")


def column(table, name):
    return dict(zip(table["term"].map(in_r), table[name], strict=True))


def assert_same(run, case, rel):
    table = run.coefficients
    assert column(table, "estimate") == approx(case["estimate"] | case.get("cutpoints", {}), rel)
    assert column(table, "std_error") == approx(case["std_error"], rel)


def likelihood(run):
    return run.summary["result"]["log_likelihood"]


def test_curves_medians_and_log_rank_tests(r, fit):
    case = r["kaplan_meier"]["lung"]
    run = fit(case, "Surv(time, event) ~ sex", "strategy=km", "strategy.times=[90,180,365,730]")
    expected = pd.DataFrame(case["curve"])
    pd.testing.assert_frame_equal(
        run.table("survival")[expected.columns], expected, check_dtype=False, rtol=1e-9
    )
    expected = pd.DataFrame(case["median"])
    assert run.table("medians")[expected.columns].values.tolist() == expected.values.tolist()
    statistics = [case[name]["chisq"] for name in ("logrank", "logrank_stratified")]
    assert run.table("tests")["chi_square"].tolist() == approx(statistics, 1e-9)


@pytest.mark.parametrize("transform", ["identity", "km"])
@pytest.mark.parametrize(
    ("name", "formula", "words"),
    [
        ("lung_stratified", "Surv(time, event) ~ age + sex + ecog + strata(site)", []),
        ("cgd_start_stop", "Surv(tstart, tstop, event) ~ treat + age", []),
        ("cgd_robust_by_patient", "Surv(tstart, tstop, event) ~ treat + age", ["data.person=id"]),
    ],
)
def test_cox(r, fit, name, formula, words, transform):
    case = r["cox"][name]
    run = fit(case, formula, *words, f"strategy.transform={transform}")
    assert_same(run, case, 1e-6)
    for key in ("log_likelihood", "null_log_likelihood", "concordance", "events"):
        assert run.summary["result"][key] == approx(case[key], 1e-9)
    expected = pd.DataFrame(case[f"zph_{transform}"])[["chisq", "df", "p"]]
    assert run.table("proportional_hazards").values[:, 1:] == approx(expected.values, 1e-6)


def test_chances_of_survival(r, fit):
    case = r["cox"]["lung_stratified"]
    run = fit(case, "Surv(time, event) ~ age + sex + ecog", "strategy.times=[180,365]")
    found = fedsim.load(run.folder).predict(pd.DataFrame(case["predicted"]["newdata"]))
    for name in ("survival", "std_error"):
        values = found[[f"{name}_180", f"{name}_365"]].values[0]
        assert values == approx(case["predicted"][name], 1e-6)


@pytest.mark.parametrize(
    ("name", "formula", "points"),
    [
        ("contraception_laplace", CONTRACEPTION, 1),
        ("contraception_agq15", CONTRACEPTION, 15),
        ("contraception_slope", "use ~ age + urban + (urban | site)", 1),
        ("cbpp_laplace", f"{HERDS} + (1 | site)", 1),
        ("cbpp_agq15", f"{HERDS} + (1 | site)", 15),
    ],
)
def test_mixed(r, fit, real_data, name, formula, points):
    case = r["glmm"][name]
    run, rows = fit(case, formula, f"strategy.points={points}"), real_data / "study" / case["file"]
    assert_same(run, case, 1e-3)
    result, rows = run.summary["result"], pd.read_csv(rows)
    covariances = [v for each in result["covariances"].values() for v in each.values()]
    expected = [each["vcov"] for each in case["variances"]]
    assert [*result["variances"].values(), *covariances] == approx(expected, 1e-3)
    saturated = 0
    if name == "cbpp_agq15":  # which lme4 leaves out
        saturated = binom.logpmf(rows["cases"], rows["size"], rows["cases"] / rows["size"]).sum()
    assert likelihood(run) - saturated == approx(case["log_likelihood"], 1e-6)

    effects = pd.DataFrame(case["site_effects"])
    at_zero = {"age": 0, "urban": "N", "livch": "0", "period": "p1"}
    chances = run.predict(effects[["site"]].assign(**at_zero)).iloc[:, -1]
    own = np.log(chances / (1 - chances)) - case["estimate"]["(Intercept)"]
    assert own.tolist() == approx(effects["(Intercept)"].tolist(), abs=1e-3)


def test_negative_binomial(r, fit):
    case = r["negative_binomial"]["melanoma"]
    run = fit(case, DEATHS, "strategy.family=negative_binomial")
    assert_same(run, case, 1e-6)
    for key in ("log_likelihood", "theta", "deviance"):
        assert run.summary["result"][key] == approx(case[key], 1e-6)
    # glm.nb states it one step short of θ. This is theta.ml's with eps=1e-12.
    assert run.summary["result"]["theta_std_error"] == approx(0.7129695761, 1e-6)


def test_quasi_poisson_and_the_warning_that_leads_to_it(r, fit):
    case = r["negative_binomial"]["melanoma_quasi"]
    run = fit(case, DEATHS, "strategy.family=quasipoisson")
    assert_same(run, case, 1e-6)
    assert run.summary["result"]["dispersion"] == approx(case["dispersion"], 1e-6)
    assert likelihood(run) is None
    warnings = fit(case, DEATHS, "strategy.family=poisson").summary["warnings"]
    assert any("5.3 times" in each and "overdispersed" in each for each in warnings)


def test_inverse_probability_weights(r, fit):
    case = r["weights"]["contraception_iptw"]
    first = fit(case["propensity"], 'I(urban == "Y") ~ age + livch')
    assert_same(first, case["propensity"], 1e-6)
    run = fit(case["propensity"], "use ~ urban", f"data.weights={first.folder}")
    assert_same(run, case | {"std_error": case["hc0"]}, 1e-6)
    assert run.summary["result"]["sum_of_weights"] == approx(case["sum_of_weights"], 1e-8)


@pytest.mark.parametrize(
    ("name", "formula", "words"),
    [
        ("housing_frequency", "I(sat == 3) ~ infl + cont", ["data.weights=freq"]),
        ("cbpp_grouped", HERDS, []),
        ("respiratory_by_patient", "outcome ~ treat + baseline + age", []),
    ],
)
def test_weights_and_grouped_counts(r, fit, name, formula, words):
    run = fit(case := r["weights"][name], formula, *words)
    assert_same(run, case, 1e-6)
    assert likelihood(run) == approx(case["log_likelihood"], 1e-9)


def test_errors_by_person(r, fit):
    case = r["weights"]["respiratory_by_patient"]
    run = fit(case, "outcome ~ treat + baseline + age", "data.person=id")
    assert_same(run, case | {"std_error": case["vcovCL_id_HC0"]}, 1e-6)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("fixed", "pooling=fixed"),
        ("DL", "pooling=dersimonian_laird"),
        ("REML", "pooling=reml"),
        ("REML_knha", "knapp_hartung=true"),
    ],
)
def test_meta_analysis(r, fit, name, word):
    case = r["meta"]["exam"]
    run = fit(case, "normexam ~ standLRT", "strategy=meta", f"strategy.{word}")
    own = run.table("sites").query("term == 'standLRT'").dropna(subset="estimate")
    expected = pd.DataFrame(case["sites"])
    assert own["site"].tolist() == expected["site"].tolist()
    for key in ("rows", "estimate", "std_error"):
        assert own[key].tolist() == approx(expected[key].tolist(), 1e-8)
    assert any("left out: 48, 54" in each for each in run.summary["warnings"])

    found, expected = {**run.coefficients.iloc[1], **run.table("heterogeneity").iloc[1]}, case[name]
    found |= {"I2": 100 * found["i2"], "Q": found["q"], "Q_p": found["q_p_value"]}
    found["prediction"] = [found[f"prediction_{end}"] for end in ("low", "high")]
    for key in filter(expected.get, expected):
        assert found[key] == approx(expected[key], 1e-4), key


def test_ordinal(r, fit):
    case = r["ordinal_multinomial"]["socatt_ordinal"]
    run = fit(case, "numpos ~ gender + age + year", "strategy.family=ordinal")
    # polr's differences are too coarse for a column in years. This is its error for age / 100.
    case["std_error"]["age"] = 0.3476841145 / 100
    assert_same(run, case, 1e-4)
    assert likelihood(run) == approx(case["log_likelihood"], 1e-9)


def test_multinomial(r, fit):
    case = r["ordinal_multinomial"]["contraception_multinomial"]
    run = fit(case, "livch ~ age + urban", "strategy.family=multinomial")
    for name in ("estimate", "std_error"):
        for expected in case[name]:
            own = run.coefficients[run.coefficients["class"] == expected.pop("_row")]
            assert column(own, name) == approx(expected, 1e-4)
    assert likelihood(run) == approx(case["log_likelihood"], 1e-9)


def test_tests_contrasts_and_standardised_means(r, fit):
    case = r["tests_contrasts_margins"]["contraception"]
    run = fedsim.load(fit(case, f"use ~ {SPLINE} + urban * livch").folder)
    assert_same(run, case, 1e-6)
    wald = {each["term"]: each["chisq"] for each in case["wald"]}
    assert column(run.table("tests"), "chi_square") == approx(wald, 1e-6)
    smaller = ("use ~ urban * livch", f"use ~ {SPLINE} + urban + livch")
    for formula, expected in zip(smaller, case["drop1"], strict=True):
        found = run.against(formula).values[0, 1:]
        assert found == approx([expected[key] for key in ("LRT", "df", "p")], 1e-6)
    found = run.contrast("urban=Y + urban=Y:livch=2").iloc[0]
    for key in ("estimate", "std_error"):
        assert found[key] == approx(case["contrast"][key], 1e-6)
    found, expected = run.standardise("urban"), case["margins"]
    assert found["estimate"].tolist() == approx([*expected["mean"], expected["difference"]], 1e-6)
    errors = [*expected["std_error"], expected["difference_std_error"]]
    assert found["std_error"].tolist() == approx(errors, 1e-6)
