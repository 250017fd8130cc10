"""Weights, people, strata, curves and meta-analysis, each against another way to the same fit."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, optimize, special, stats

import fedsim
from tests.support.studies import cohort, fit, numbers

pytestmark = pytest.mark.slow

MODELS = {
    "gaussian": ("sbp ~ age + stage",),
    "binomial": ("ill ~ age + stage",),
    "grouped": ("cbind(hits, tried - hits) ~ age + stage",),
    "poisson": ("visits ~ age + offset(log(days))", "strategy.family=poisson"),
    "quasipoisson": ("visits ~ age + stage", "strategy.family=quasipoisson"),
    "negative_binomial": ("visits ~ age + stage", "strategy.family=negative_binomial"),
    "ordinal": ("pain ~ age + stage", "strategy.family=ordinal"),
    "multinomial": ("pain ~ age + arm", "strategy.family=multinomial"),
    "cox": ("Surv(start, days, died) ~ age + stage + strata(sex)", "strategy.ties=breslow"),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture(scope="module")
def table():
    return cohort(rows=450)


def assert_same(first, second, rel=1e-6):
    assert numbers(first) == approx(numbers(second), rel, nan_ok=True)


@each_model
def test_frequency_weights_give_the_fit_to_the_repeated_rows(table, model):
    weighted = table.assign(times=table["times"] % 4)  # some are 0
    run = fit(weighted, *model, "data.weights=times")
    repeated = fit(weighted.loc[weighted.index.repeat(weighted["times"])], *model)
    assert_same(run.coefficients, repeated.coefficients)
    key = "dispersion" if "strategy.family=quasipoisson" in model else "log_likelihood"
    both = [each.summary["result"][key] for each in (run, repeated)]
    assert both[0] == approx(both[1], 1e-9)


@each_model
def test_a_persons_copies_add_nothing_to_what_her_one_row_says(table, model):
    copies = pd.concat([table] * 3).rename_axis("id").reset_index().sample(frac=1, random_state=0)
    found = fit(copies, *model, "data.person=id", "runtime.nodes=2").coefficients
    if "died" not in model[0]:  # as in R, only Cox's errors have no factor for few people
        found["std_error"] *= np.sqrt(449 / 450)
    assert_same(found, fit(table, *model, "strategy.errors=robust").coefficients)


@each_model
def test_a_sites_own_estimates_are_those_of_a_fit_to_it_alone(table, model):
    sites = fit(table, *model, "strategy=meta", "data.weights=weight").table("sites")
    alone = fit(table[table["site"] == "b"], *model, "data.weights=weight").coefficients
    assert_same(sites[sites["site"] == "b"], alone, 1e-5)


@each_model
def test_the_likelihood_ratio_is_on_the_larger_models_rows(table, model):
    gaps = table.assign(age=table["age"].where(table.index % 3 > 0))
    smaller = model[0].replace("~ age + ", "~ ")
    run = fit(gaps, *model, f"strategy.against={smaller}")
    large, small = (r.summary["result"] for r in (run, fit(gaps.dropna(), smaller, *model[1:])))
    if "dispersion" in large:
        expected = (small["deviance"] - large["deviance"]) / large["dispersion"]
    else:
        expected = 2 * (large["log_likelihood"] - small["log_likelihood"])
    degrees = 3 if "strategy.family=multinomial" in model else 1
    found = run.against(smaller).values[0, 1:]
    assert found == approx([expected, degrees, stats.chi2.sf(expected, degrees)], 1e-5)


@pytest.mark.parametrize("target", ["sbp", "ill"])
def test_mixed_models_are_compared_by_maximum_likelihood(target):
    rows, plain = cohort(sites=[*"abcdefgh"]), ["strategy.reml=false"]
    formulas = [f"{target} ~ {terms} + (age | site)" for terms in ("age + stage", "stage")]
    large, small = (fit(rows, f, *plain).summary["result"]["log_likelihood"] for f in formulas)
    assert fit(rows, formulas[0]).against(formulas[1])["chi_square"][0] == approx(
        2 * (large - small), 1e-5
    )


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("cox", "grouped")])
def test_a_standardised_mean_is_the_mean_prediction(table, name):
    formula, *words = MODELS[name]
    words += ["strategy.site_intercepts=true"] * (name in ("gaussian", "binomial"))
    run = fit(table, f"{formula} + age:arm + arm", *words, "strategy.standardise=arm")
    found = run.table("standardised")
    means = [run.predict(table.assign(arm=level)).iloc[:, -1].mean() for level in (0, 1)]
    assert found["estimate"][-3:].tolist() == approx([*means, means[1] - means[0]], 1e-6)
    if name == "gaussian":  # where the difference is a contrast
        expected = run.contrast(f"arm + {table['age'].mean():.12f} * age:arm")
        columns = ("estimate", "std_error", "p_value", "low")
        assert numbers(found[-1:], columns) == approx(numbers(expected, columns), 1e-6)


def test_a_contrast_is_the_coefficient_under_another_reference(table):
    found = fit(table, "sbp ~ stage", "strategy.contrast=stage=III - stage=II").table("contrasts")
    other = fit(table, "sbp ~ relevel(stage, 'II')").coefficients[-1:]
    assert numbers(found, found.columns[1:]) == approx(numbers(other, found.columns[1:]), 1e-9)


def test_a_whole_term_of_a_linear_model_has_the_f_test(table):
    expected = stats.f_oneway(*(rows for _, rows in table["sbp"].groupby(table["stage"])))
    found = fit(table, "sbp ~ stage").table("tests").values[0, 1:]
    assert found == approx([2 * expected.statistic, 2, expected.pvalue], 1e-9)


def test_weights_from_an_earlier_fit_and_their_balance(table):
    first = fit(table, "arm ~ age + stage", "strategy.site_intercepts=true")
    chance = first.predict(table)["probability_1"]
    weights = 1 / chance.where(table["arm"] == 1, 1 - chance)
    run = fit(table, "Surv(days, died) ~ arm", f"data.weights={first.folder}")
    expected = fit(table.assign(w=weights), "Surv(days, died) ~ arm", "data.weights=w")
    assert_same(run.coefficients, expected.coefficients)
    assert run.summary["result"]["effective_rows"] == approx(
        weights.sum() ** 2 / (weights @ weights)
    )

    arms = table["age"].groupby(table["arm"])
    after = (table["age"] * weights).groupby(table["arm"]).sum() / weights.groupby(
        table["arm"]
    ).sum()
    differences = [each.diff()[1] / np.sqrt(arms.var().mean()) for each in (arms.mean(), after)]
    balance = run.table("balance").set_index("term")
    assert balance.loc["age"].tolist() == approx(differences, 1e-6)
    assert balance.index.tolist() == ["age", "stage=I", "stage=II", "stage=III"]


def test_split_rows_and_strata_give_the_plain_fit(table):
    cut = table["days"] // 2
    halves = [table.assign(start=0, days=cut, died=0), table.assign(start=cut)]
    words = ["strategy.times=[100,400,9000]"]
    run = fit(pd.concat(halves), "Surv(start, days, died) ~ age + stage + strata(sex)", *words)
    apart = table.assign(site=table["site"] + table["sex"])
    plain = fit(apart, "Surv(days, died) ~ age + stage", *words)
    assert_same(run.coefficients, plain.coefficients, 1e-8)
    assert run.summary["result"]["concordance"] == approx(plain.summary["result"]["concordance"])
    both = [each.table("proportional_hazards")["chi_square"].tolist() for each in (run, plain)]
    assert both[0] == approx(both[1], 1e-7)
    found, expected = run.predict(table).filter(like="00"), plain.predict(apart).filter(like="00")
    assert found.values == approx(expected.values, 1e-7, nan_ok=True)
    assert found["survival_400"].notna().all() and found["survival_9000"].isna().all()


def test_hazards_that_cross_are_remarked_on(table):
    days = np.random.default_rng(0).weibull(np.where(table["arm"], 0.6, 2.5))
    run = fit(table.assign(days=days), "Surv(days, died) ~ arm + sex")
    assert any("aren't proportional for arm (p" in each for each in run.summary["warnings"])
    assert not fit(table, "Surv(days, died) ~ arm + age").summary["warnings"]


@pytest.mark.parametrize("unit", [1, 100.1])
def test_the_unit_of_sampling_weights_changes_no_test_and_no_interval(table, unit):
    """The robust score test is from the residuals of R's coxph, on rows split at every time."""
    words = ["data.weights=weight", "strategy.times=[300]", "strategy.ties=breslow"]
    run = fit(table.assign(weight=table["weight"] * unit), "Surv(days, died) ~ arm + age", *words)
    found = run.table("proportional_hazards")["chi_square"].tolist()
    assert found == approx([2.8093677, 0.082515165, 4.0132215], 1e-6)
    rows = table[table["site"] == "a"]
    risks = rows["weight"] * run.predict(rows)["prediction"]
    events = rows.query("died == 1 and days <= 300")
    steps = events["weight"] / [risks[rows["days"] >= day].sum() for day in events["days"]]
    assert run.table("baseline")["hazard_variance"][0] == approx(steps @ steps, 1e-6)


def test_curves_and_the_log_rank_test_are_scipys(table):
    run = fit(table, "Surv(days, died) ~ arm", "strategy=km", "runtime.nodes=2")
    arms = [
        stats.CensoredData.right_censored(rows["days"], rows["died"] == 0)
        for _, rows in table.groupby("arm")
    ]
    found, expected = run.table("survival").query("group == 'arm=1'"), stats.ecdf(arms[1]).sf
    assert found["survival"].tolist() == approx(expected.probabilities, 1e-9)
    inner = found["survival"].between(0, 1, "neither").to_numpy()
    low = expected.confidence_interval(method="log-log").low.probabilities
    assert found["low"][inner].tolist() == approx(low[inner], 1e-8)
    assert run.table("tests")["p_value"][0] == approx(stats.logrank(*arms).pvalue, 1e-9)
    with pytest.raises(fedsim.InputError, match="no model to predict with"):
        run.predict(table)


def test_a_curve_with_late_entry_and_no_censoring(table):
    rows = table.assign(died=1)
    curve = fit(rows, "Surv(start, days, died) ~ 1", "strategy=km").table("survival")
    at_risk = [((rows["start"] < t) & (t <= rows["days"])).sum() for t in curve["time"]]
    ends = rows["days"].value_counts().sort_index().to_numpy()
    assert curve["survival"].tolist() == approx(np.cumprod(1 - ends / at_risk), abs=1e-12)


def test_weighted_curves_and_tests_within_strata_are_rs(table):
    """From survfit, survdiff, and the robust score test of coxph with Breslow's ties."""
    words = ["Surv(start, days, died) ~ arm + strata(sex)", "strategy=km", "strategy.times=[300]"]
    run = fit(table, *words, "data.weights=weight")
    found = numbers(run.table("survival"), ("survival", "std_error")).ravel()
    assert found == approx([0.41704831, 0.039030255, 0.5095845, 0.041269138], 1e-6)
    assert run.table("tests")["chi_square"].tolist() == approx([2.4901779, 1.8485671], 1e-6)
    plain = fit(table, "Surv(days, died) ~ arm + strata(sex)", "strategy=km")
    assert plain.table("tests")["chi_square"].tolist() == approx([4.1536672, 3.7824253], 1e-6)

    counted = fit(table, *words, "data.weights=times")
    repeated = fit(table.loc[table.index.repeat(table["times"])], *words)
    for name in ("survival", "tests", "medians"):
        pd.testing.assert_frame_equal(counted.table(name), repeated.table(name), check_dtype=False)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("sbp", [120.427, -3.36577, 0.66584, 1.02342, 0.851284, 3.42059]),
        (
            "cbind(hits, tried - hits)",
            [0.0226394, -0.336382, 0.0703336, 0.0539918, 0.0462578, 0.00738583],
        ),
    ],
)
def test_uncorrelated_random_terms_are_lme4s(target, expected):
    """The estimates, their errors, and the two variances."""
    run = fit(cohort(sites=[*"abcdefghijkl"]), f"{target} ~ arm + (arm || site)")
    variances = [*run.summary["result"]["variances"].values()][:2]
    assert [*numbers(run.coefficients).T.ravel(), *variances] == approx(expected, 1e-3)


@pytest.mark.parametrize("errors", ["model", "robust"])
def test_a_site_with_one_outcome_is_left_out_of_the_pooling(table, errors):
    words = ["ill ~ arm", "strategy=meta", f"strategy.errors={errors}"]
    run = fit(table.assign(ill=table["ill"] * (table["site"] != "a")), *words)
    assert_same(run.coefficients, fit(table[table["site"] != "a"], *words).coefficients)
    assert "are left out: a." in " ".join(run.summary["warnings"])


def test_a_site_that_lacks_a_middle_class_has_its_own_ordinal_fit(table):
    rows, model = table.query("site != 'b' or pain != 1"), ("pain ~ age", "strategy.family=ordinal")
    own = fit(rows, *model, "strategy=meta").table("sites").query("site == 'b'")
    assert_same(own.dropna(subset="estimate"), fit(rows.query("site == 'b'"), *model).coefficients)


def test_a_hazard_ratio_within_one_client_has_no_cluster_error(table):
    rows = table.assign(own=table["arm"] * (table["site"] == "a"))
    found = fit(rows, "Surv(days, died) ~ own", "strategy.errors=cluster").coefficients
    assert found["estimate"].notna().all() and found["p_value"].isna().all()


def test_only_the_level_with_no_counts_is_called_infinite(table):
    rows = table.assign(visits=table["visits"] * (table["stage"] != "II"))
    run = fit(rows, "visits ~ stage", "strategy.family=negative_binomial")
    assert "The estimates of stage=II may" in " ".join(run.summary["warnings"])


def test_a_term_that_a_site_cannot_estimate_is_pooled_without_it(table):
    lacks_reference = (table["site"] == "a") & (table["stage"] == "I")
    rows = table[~lacks_reference]
    rows = rows.assign(ill=rows["ill"].where((rows["site"] != "b") | (rows["stage"] != "II"), 0))
    run = fit(rows, "ill ~ age + stage", "strategy=meta")
    blank = run.table("sites").query("estimate != estimate")
    assert (blank["site"] + " " + blank["term"]).tolist() == [
        *(f"a {term}" for term in ("intercept", "stage=II", "stage=III")),
        "b stage=II",
    ]
    assert run.table("heterogeneity")["sites"].tolist() == [2, 3, 1, 2]


def test_quadrature_maximises_the_integral():
    rows = cohort(rows=120, sites=[*"abcdefghijkl"])
    run = fit(rows, "visits ~ arm + (1 | site)", "strategy.family=poisson", "strategy.points=25")

    def log_likelihood(theta):
        def integrand(b, own):
            mean = np.exp(theta[0] + theta[1] * own["arm"].to_numpy() + theta[2] * b[:, None])
            return stats.poisson.pmf(own["visits"], mean).prod(axis=1) * stats.norm.pdf(b)

        grid = np.linspace(-8, 8, 801)
        each = (integrate.simpson(integrand(grid, own), x=grid) for _, own in rows.groupby("site"))
        return np.log([*each]).sum()

    result = run.summary["result"]
    theta = np.r_[run.coefficients["estimate"], result["variances"]["intercept"] ** 0.5]
    assert result["log_likelihood"] == approx(log_likelihood(theta), 1e-9)
    assert optimize.approx_fprime(theta, log_likelihood) == approx(0, abs=1e-3)


def test_clients_that_are_alike_give_the_plain_logistic_fit(table):
    alike = pd.concat(
        [table.assign(site=name, age=table["age"] + n / 1e6) for n, name in enumerate("abcde")]
    )
    run = fit(alike, "ill ~ age + (1 | site)")
    assert (
        run.summary["result"]["variances"] == {"intercept": 0} and run.summary["result"]["singular"]
    )
    assert_same(run.coefficients, fit(alike, "ill ~ age").coefficients, 1e-5)


def test_counts_that_vary_too_little_give_poissons_fit(table):
    rows = table.assign(visits=np.random.default_rng(0).binomial(6, special.expit(table["arm"])))
    run = fit(rows, "visits ~ arm", "strategy.family=negative_binomial")
    assert_same(
        run.coefficients, fit(rows, "visits ~ arm", "strategy.family=poisson").coefficients, 1e-4
    )
    assert any("θ is really infinite" in each for each in run.summary["warnings"])


def test_ordered_words_are_fitted_in_the_order_given(table):
    names = np.array(["none", "mild", "bad", "awful"])
    rows, family = table.assign(word=names[table["pain"]]), "strategy.family=ordinal"
    run = fit(rows, f"ordered(word, levels=c{tuple(names.tolist())}) ~ age", family)
    assert_same(run.coefficients, fit(rows, "pain ~ age", family).coefficients, 1e-9)
    slope, *cuts = run.coefficients["estimate"]
    chances = fedsim.load(run.folder).predict(rows)[[f"probability_{name}" for name in names]]
    expected = special.expit(cuts - slope * rows[["age"]].to_numpy())
    assert chances.cumsum(axis=1).values[:, :-1] == approx(expected, 1e-6)


def test_the_cohort_by_treatment(table):
    with fedsim.connect("data.client=site", data=table) as study:
        found = study.describe(
            "strategy.by=arm", "data.formula=Surv(start, days, died) ~ arm + sex"
        )
        by_site = study.describe("data.features=[sbp]").query("variable == 'sbp'")
    quartiles = ["lower_quartile", "median", "upper_quartile"]
    expected = table.groupby("site")["sbp"].describe()[["25%", "50%", "75%"]]
    assert by_site[quartiles].values[1:] == approx(expected.values)

    arms = (table["days"] - table["start"]).groupby(table["arm"])
    watched = found.query("variable == '(follow-up)'")
    assert watched["group"].tolist() == ["(overall)", "0", "1"]
    assert watched["median"][1:].tolist() == arms.median().tolist()
    assert watched["smd"].tolist() == approx([arms.mean().diff()[1] / arms.var().mean() ** 0.5] * 3)
    men = (table["sex"] == "m").groupby(table["arm"]).mean()
    smd = men.diff()[1] / (men * (1 - men)).mean() ** 0.5
    assert found.query("level == 'm'")["smd"].tolist() == approx([smd] * 3)


PRIVATE = ("privacy=gaussian", "data.public={age:{low:0,high:99},ill:[0,1]}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("stage ~ age", "strategy.family=ordinal"), r"ordered\(stage, levels=c\('I', 'II', 'III'"),
        (("ill ~ age", "strategy.family=multinomial"), "takes 3 to 50 classes"),
        (("sbp ~ age", "strategy.family=negative_binomial"), "needs counts"),
        (("cbind(hits, tried - times) ~ age",), "index .*negative or not whole"),
        (("cbind(hits, tried) ~ age", "strategy.family=poisson"), "is for a binomial model"),
        (("Surv(days, start, died) ~ age",), "ends no later than it starts"),
        (("Surv(days, died) ~ age", "strategy=km"), "Divide a number"),
        (("sbp ~ age + (1 | site)", "data.weights=weight"), "data.weights. Leave that out.$"),
        (("Surv(days, died) ~ arm", "privacy=gaussian"), "strategy=cox has no private form"),
        (("Surv(days, died) ~ age + (1 | site)",), "random terms. Change data.formula.$"),
        (("Surv(days, died) ~ arm", "strategy=km", "data.person=sex"), "or use strategy=cox.$"),
        (("Surv(days, died) ~ age + cluster(id)",), "data.person=id"),
        (("ill ~ age + (arm | site)", "strategy.points=5"), "for one random term"),
        (("ill ~ age + (1 | site)", "strategy.reml=true"), "reml has no effect"),
        (("sbp ~ age + (1 | site)", "strategy.points=5"), "points has no effect"),
        (("ill ~ age", "data.person=sex", "strategy.errors=model"), "data.person has no effect"),
        (("ill ~ age", "strategy.against=ill ~ sex"), "it has sex, which the fit lacks"),
        (("ill ~ age * sex", "strategy.against=ill ~ age + age:sex"), "lacks sex but has age:sex"),
        (("ill ~ age:sex + age:stage", "strategy.against=ill ~ age:stage"), "Add age to both"),
        (
            ("ill ~ 0 + I(age > 50) + I(sbp > 120)", "strategy.against=ill ~ 0 + I(sbp > 120)"),
            "with no intercept",
        ),
        (("ill ~ age", "strategy.against=ill ~ 1", "data.weights=weight"), "compares likelihoods"),
        (("ill ~ age", "strategy.standardise=age"), "needs categories, or 0 and 1"),
        (("ill ~ arm + I(arm * age)", "strategy.standardise=arm"), "stays as it is"),
        (("ill ~ age", "data.weights=weight", *PRIVATE), "data.weights.*without privacy"),
        (("ill ~ age", "data.person=sex", *PRIVATE), "data.person.*without privacy"),
        (("ill ~ age", "strategy.against=ill ~ 1", *PRIVATE), "has no strategy.against"),
        (("ill ~ age", "strategy.family=negative_binomial", *PRIVATE), "use privacy=none"),
    ],
)
def test_what_cannot_be_fitted_says_why(table, given, message):
    with pytest.raises(fedsim.InputError, match=message):
        fit(table, *given)


def test_a_stored_run_is_not_tested_on_rows_that_have_changed(table, tmp_path):
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    words = ["data=csv", f"data.path={path}", "data.client=site", "data.formula=ill ~ age"]
    run = fedsim.load(fedsim.run(words).folder)
    table[1:].to_csv(path, index=False)
    with pytest.raises(fedsim.InputError, match="The rows have changed"):
        run.against("ill ~ 1")
