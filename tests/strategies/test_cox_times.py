"""Survival times as users have them: differences, dates, and rows far from all others."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

import fedsim

RNG = np.random.default_rng(5)
X = RNG.normal(size=150).round(2)
TABLE = pd.DataFrame(
    {
        "site": np.arange(150) % 3,
        "x": X,
        "days": np.ceil(RNG.exponential(12 * np.exp(-X))) + 1,
        "ill": RNG.binomial(1, 0.8, 150),
    }
)
START = pd.Timestamp("2019-12-20") + pd.to_timedelta(RNG.integers(0, 400, 150), "D")
DATED = TABLE.assign(start=START, end=START + pd.to_timedelta(TABLE["days"], "D"))


def fit(table, formula, folder, *words):
    words = [f"data.formula={formula}", "data.client=site", f"out={folder}/run", *words]
    if isinstance(table, pd.DataFrame):
        return fedsim.run(words, table)
    return fedsim.run(["data=csv", f"data.path={table}", *words])


def assert_is_the_fit_of_whole_days(run):
    expected = PHReg(TABLE["days"], X[:, None], TABLE["ill"], strata=TABLE["site"], ties="efron")
    expected = expected.fit(tol=1e-12)
    found = run.coefficients[["estimate", "std_error"]].to_numpy().ravel()
    np.testing.assert_allclose(found, [*expected.params, *expected.bse], rtol=1e-6)


def written(form):
    return DATED.assign(**{name: DATED[name].dt.strftime(form) for name in ("start", "end")})


def test_times_that_differ_only_by_rounding_are_tied(tmp_path):
    entry = RNG.uniform(30, 90, 150).round(1)
    table = TABLE.assign(entry=entry, exit=(entry + TABLE["days"] / 10).round(1))
    assert (table["exit"] - table["entry"]).nunique() > TABLE["days"].nunique()
    run = fit(table, "Surv(exit - entry, ill) ~ x", tmp_path)
    assert_is_the_fit_of_whole_days(run)
    exact = fit(TABLE, "Surv(days, ill) ~ x", tmp_path / "exact").summary["result"]
    assert run.summary["result"]["concordance"] == exact["concordance"]


@pytest.mark.parametrize(("x", "ill"), [(999, 0), (-999, 0), (999, 1), (99999, 1)])
def test_a_far_row_that_leaves_first_changes_nothing(tmp_path, x, ill):
    far = pd.DataFrame({"site": [0], "x": x, "days": 1.0, "ill": ill})
    run = fit(pd.concat([far, TABLE], ignore_index=True), "Surv(days, ill) ~ x", tmp_path)
    assert_is_the_fit_of_whole_days(run)
    assert "infinite" not in str(run.summary["warnings"])


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d%b%Y", "%Y%m%d", "%b %d, %Y"]
)
def test_a_difference_of_dates_is_in_days(tmp_path, form):
    written(form).to_csv(path := tmp_path / "t.csv", index=False)
    assert_is_the_fit_of_whole_days(fit(path, "Surv(end - start, ill == 1) ~ x", tmp_path))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_dates_come_from_other_formats_too(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    (DATED.to_excel if suffix == "xlsx" else DATED.to_parquet)(path, index=False)
    assert_is_the_fit_of_whole_days(fit(path, "Surv(as.numeric(end - start), ill) ~ x", tmp_path))


def test_a_row_with_no_date_is_left_out(tmp_path):
    table = pd.concat([DATED[:1].assign(end=pd.NaT), DATED], ignore_index=True)
    assert_is_the_fit_of_whole_days(fit(table, "Surv(end - start, ill) ~ x", tmp_path))


def test_dates_that_could_have_the_day_or_the_month_first_need_their_form(tmp_path):
    table = TABLE.assign(start="01/02/2020", end=[f"0{n % 9 + 1}/03/2021" for n in range(150)])
    with pytest.raises(fedsim.InputError, match=r"day or the month first.*date_format"):
        fit(table, "Surv(end - start, ill) ~ x", tmp_path)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(end, ill) ~ x", r"is a date.*end - start"),
        ("Surv(days, ill) ~ x:log(days)", "days is the survival time"),
        ("Surv(days - x, ill) ~ x + offset(days)", "days is the survival time"),
    ],
)
def test_what_is_no_time_or_no_covariate_is_refused(tmp_path, formula, message):
    with pytest.raises(fedsim.InputError, match=message):
        fit(DATED, formula, tmp_path)
