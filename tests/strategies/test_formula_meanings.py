"""Formulas that could be taken in more than one way, and what a fit says, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import special
from statsmodels.api import OLS, Logit

import fedsim
from fedsim.cli import main
from fedsim.config.migrations import refuse_miscoded
from tests.support.helpers import connected

RNG = np.random.default_rng(3)
X = RNG.normal(size=200)
TABLE = pd.DataFrame(
    {
        "site": np.repeat(list("abcd"), 50),
        "x": X,
        "ecog": RNG.integers(0, 4, 200),
        "arm": RNG.choice(["control", "drug", "placebo"], 200),
        "dead": RNG.binomial(1, special.expit(1.5 * X)),
        "y": 40 * X + RNG.normal(size=200),
    }
)


@pytest.fixture
def fit(tmp_path):
    def fitted(formula, *words, table=TABLE):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return fedsim.run(
            [f"data.formula={formula}", "data.client=site", f"out={out}", *words], table
        )

    return fitted


def columns(*values):
    return np.column_stack([np.ones(len(values[0])), *values]).astype(float)


@pytest.mark.parametrize(
    ("target", "modelled"), [("I(1 - dead)", "1"), ("I(dead == 0)", "True"), ("I(!dead)", "True")]
)
def test_a_computed_target_with_two_values_gets_a_logistic_regression(fit, target, modelled):
    run, expected = fit(f"{target} ~ x"), Logit(1 - TABLE["dead"], columns(X)).fit(disp=0)
    np.testing.assert_allclose(run.coefficients["estimate"], expected.params, rtol=1e-7)
    assert run.summary["result"]["modelled_class"] == modelled


def test_more_of_rs_functions_and_a_target_without_brackets(fit):
    terms = "exp(x) + log10(abs(x)) + pmin(x, 1) + ifelse(no=0, test=dead, yes=x)"
    run = fit(f"y - ecog ~ {terms} + cut(x, c(-Inf, 0, Inf), right=F)")
    x = columns(np.exp(X), np.log10(abs(X)), X.clip(max=1), TABLE["dead"] * X, X >= 0)
    expected = OLS(TABLE["y"] - TABLE["ecog"], x).fit()
    np.testing.assert_allclose(run.coefficients["estimate"], expected.params, rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "problem", "rows"),
    [
        ("Surv(y, dead) ~ ecog", "y is negative", TABLE["y"] < 0),
        ("y ~ cut(ecog, c(0, 1, 3))", "cut(ecog) has none of its levels", TABLE["ecog"] == 0),
        ("cbind(dead, ecog) ~ x", "cbind() are 0", TABLE["dead"] + TABLE["ecog"] == 0),
    ],
)
def test_rows_that_a_formula_makes_odd_are_counted(fit, formula, problem, rows):
    assert f"{problem} in {rows.sum()} of the rows" in " ".join(fit(formula).summary["warnings"])


def test_a_ratio_stands_beside_its_own_interval(fit, capsys):
    found = fit("dead ~ x").coefficients
    expected = np.exp(Logit(TABLE["dead"], columns(X)).fit(disp=0).conf_int())
    assert list(found)[-3:] == ["odds_ratio", "ratio_low", "ratio_high"]
    np.testing.assert_allclose(found[["ratio_low", "ratio_high"]], expected, rtol=1e-6)
    header = next(line for line in capsys.readouterr().out.splitlines() if "odds_ratio" in line)
    assert header.split()[-4:] == ["p_value", "odds_ratio", "ratio_low", "ratio_high"]


def test_a_tiny_p_value_is_never_zero(fit, capsys):
    assert 0 < fit("y ~ x").coefficients["p_value"][1] < 1e-300
    assert "<0.0001" in capsys.readouterr().out


def test_conditions_follow_the_logic_of_missing_cells(fit):
    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 10 == 0))
    run = fit("y ~ I(x > 0 & arm != 'drug')", table=table)
    truth = (table["x"].astype("Float64") > 0) & (table["arm"] != "drug")  # pandas' own logic
    known = truth.notna()
    expected = OLS(table["y"][known], columns(truth[known])).fit()
    assert 180 < run.summary["result"]["rows_used"] == known.sum() < 200
    np.testing.assert_allclose(run.coefficients["estimate"], expected.params, rtol=1e-7)
    np.testing.assert_allclose(run.predict(table[known])["prediction"], expected.fittedvalues)


@pytest.mark.parametrize(
    ("term", "reference"),
    [
        ("factor(ecog), '2'", "ecog=2"),
        ("factor(ecog), 0", "ecog=0"),  # there is no 0th level
        ("factor(ecog), 4", "ecog=3"),  # and none named 4
        ("arm, 2", "arm=drug"),
    ],
)
def test_a_reference_level_with_one_reading_is_taken(fit, term, reference):
    name = reference.partition("=")[0]
    others = {f"{name}={level}" for level in TABLE[name]} - {reference}
    assert set(fit(f"y ~ relevel({term})").coefficients["term"]) == {"intercept", *others}


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ relevel(factor(ecog), 2)", r"\(ecog\), '2'\) for the first.*\(ecog\), '1'\) for"),
        ("y ~ I(arm == 'Drug')", "arm has no level Drug. It has control"),
        ("y ~ x > 0", r"inside I\(\)"),
        ("y ~ I(ecog = 1 + 1 = 2)", "write =="),
        ("y ~ I(ecog %in% c(1, x))", "must be a number, or a level in quotes"),
        ("y ~ poly(x, 2)", "Add raw=TRUE"),
        ("y ~ cut(x, 3)", "three different breaks"),
        ("y ~ x + (arm || site)", "one number each, and arm isn't"),
        ("y ~ I(0 < x < 1)", "Join two conditions with &"),
        ("y ~ I(ecog == 1 | 2)", "bare number"),
        ("Surv(y, dead) ~ x * strata(arm)", "a term of its own"),
        ("y ~ x + (1 | site) + (0 + x | site)", "before one bar"),
        ("y ~ factor(ecog) + (ecog | site)", "written in two ways"),
    ],
)
def test_an_unclear_formula_gets_advice_that_fits(fit, formula, message):
    with pytest.raises(fedsim.InputError, match=message):
        fit(formula)


def test_the_later_of_collinear_columns_is_left_out(fit):
    run = fit("y ~ x + ecog + I(x - 2 * ecog + 1) + dead")
    expected = OLS(TABLE["y"], columns(X, TABLE["ecog"], TABLE["dead"])).fit()
    found = run.coefficients.dropna(subset="estimate")
    assert list(found["term"]) == ["intercept", "x", "ecog", "dead"]
    np.testing.assert_allclose(found[["estimate", "std_error"]].T, [expected.params, expected.bse])
    assert load_file(run.folder / "model.safetensors")["weight"].ravel()[2] == 0


def test_a_factor_with_one_level_is_shown_as_having_no_estimate(fit):
    run = fit("y ~ x + arm", table=TABLE.assign(arm="drug"))
    assert run.coefficients.set_index("term")["estimate"].isna().to_dict()["arm=drug"]
    assert "no estimate: arm=drug" in str(run.summary["warnings"])


def test_a_bar_has_its_own_columns_whatever_the_fixed_part_has(fit):
    rng = np.random.default_rng(0)
    site, is_drug = np.repeat(np.arange(20), 12), np.tile([0, 1], 120)
    y = rng.normal(size=(20, 2))[site, is_drug] * 2 + rng.normal(size=240)
    table = pd.DataFrame({"site": site, "arm": np.where(is_drug, "drug", "control"), "y": y})
    # In a balanced trial, the effect's test is the paired one of the sites' own differences.
    paired = table.pivot_table("y", "site", "arm").eval("drug - control")
    formulas = ["arm + (0 + arm | site)", "relevel(arm, drug) + (arm | site)"]
    for run in (fit(f"y ~ {formula}", table=table) for formula in formulas):
        effect = run.coefficients.iloc[1]
        assert len(run.coefficients) == 2
        assert abs(effect["estimate"]) == pytest.approx(abs(paired.mean()))
        assert effect["std_error"] == pytest.approx(paired.sem(), rel=1e-5)
    own = run.predict(table)["prediction"]
    np.testing.assert_allclose(
        fit(f"y ~ {formulas[0]}", table=table).predict(table)["prediction"], own, atol=1e-5
    )


@pytest.mark.parametrize(("clients", "advised"), [(4, False), (60, True)])
def test_cluster_errors_are_advised_only_where_clients_are_many(fit, clients, advised):
    rng = np.random.default_rng(1)
    site, x = np.arange(2400) % clients, rng.normal(size=2400)
    ill = rng.binomial(1, special.expit(x + np.linspace(-2, 2, clients)[site]))
    run = fit("ill ~ x", table=pd.DataFrame({"site": site, "x": x, "ill": ill}))
    warnings = str(run.summary["warnings"])
    assert "differ more than chance" in warnings
    assert ("errors=cluster" in warnings) == advised


@pytest.mark.parametrize(
    "formula", ["dead ~ x", "Surv(y, dead) ~ ecog", "y ~ ecog + (ecog | site)"]
)
def test_a_fit_that_is_cut_short_says_so(fit, formula):
    summary = fit(formula, "rounds=1").summary
    assert not summary["result"]["converged"]
    assert "not converged" in str(summary["warnings"])


def test_a_table_is_described_without_a_target(tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    words = [f"data.path={tmp_path}/t.csv", "data.client=site", f"out={tmp_path}/cohort"]
    assert main(["describe", "data=csv", *words]) == 0
    found = pd.read_csv(tmp_path / "cohort/cohort.csv").query("site == '(overall)'")
    assert list(found["variable"].unique()) == ["(rows)", *TABLE.columns[1:]]
    assert found.set_index("variable")["mean"]["y"] == pytest.approx(TABLE["y"].mean())


def test_a_stored_fit_that_lacked_a_column_does_not_go_on(tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    words = f"data=csv data.path={tmp_path}/t.csv data.client=site data.formula=y~0+x:ecog+x:arm"
    schema = connected(words).federation.schema
    refuse_miscoded({"point": np.zeros(5)}, schema, {"name": "glm"})
    with pytest.raises(fedsim.InputError, match="left a column out"):
        refuse_miscoded({"point": np.zeros(4)}, schema, {"name": "glm"})
