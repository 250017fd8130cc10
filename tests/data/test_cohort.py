"""`data.where`, and the conditions, bands and dates that it shares with formulas."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import fedsim
from fedsim.base.settings import build
from fedsim.config.overrides import compose
from tests.support.studies import cohort, fit, numbers


@pytest.fixture(scope="module")
def table():
    rows = cohort(rows=300)
    rows["seen"] = pd.Timestamp("2019-06-01 08:30") + pd.to_timedelta(rows["days"], "D")
    return rows.mask((np.random.default_rng(1).random(rows.shape) < 0.1) & (rows.columns == "sbp"))


def read(table, *words):
    reader = build("data", compose(["data=csv", "data.path=null", *words])["data"])
    reader.frame = table
    return reader.load()


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ("age >= 40 & arm == 1", "age >= 40 and arm == 1"),
        ("arm & !(stage == 'I' | age < 50)", "arm == 1 and stage != 'I' and age >= 50"),
        ('stage %in% c("I", "III") | sex != "f"', "stage != 'II' or sex == 'm'"),
        ("pain %in% 1:2 & age %in% seq(30, 80, 5)", "1 <= pain <= 2 and age % 5 == 0"),
        ("!(sbp > 120)", "sbp <= 120"),
        ("!sbp %in% 1:200", "not sbp % 1 == 0"),  # as in R, a missing cell is in no list
        ("is.na(sbp) | sbp > 120", "not sbp <= 120"),
        ("site != 'b' & days > start + 30", "site != 'b' and days > start + 30"),
        ("seen >= '2020-01-01'", "seen >= '2020-01-01'"),
        ("seen <= as.Date('2020-02-27')", "seen < '2020-02-28'"),
        ("seen - as.Date('2019-06-01') > 365", "days > 365"),
    ],
)
def test_it_keeps_the_rows_that_pandas_does(table, where, query):
    source = read(table, "data.formula=visits ~ age", f"data.where={where}")
    assert source.origin.tolist() == table.query(query, engine="python").index.tolist()
    assert source.y.tolist() == table["visits"][source.origin].tolist()


def test_a_fit_is_that_of_the_chosen_rows_and_the_flow_counts_each_step(table):
    run = fit(table, "ill ~ log(start) + sbp", "data.where=start > 0 & (age >= 40 & sex == 'f')")
    late = table[table["start"] > 0]
    chosen = late[(late["age"] >= 40) & (late["sex"] == "f")]
    expected = fit(chosen, "ill ~ log(start) + sbp").coefficients
    assert numbers(run.coefficients) == approx(numbers(expected), 1e-9)
    flow = run.table("flow")
    assert flow["step"][1:3].tolist() == ["start > 0", "(age >= 40 & sex == 'f')"]
    assert flow["remaining"].tolist() == [300, len(late), len(chosen), chosen["sbp"].count()]
    assert flow["left_out"].sum() == 300 - run.summary["result"]["rows_used"]
    assert len(run.predict(late)) == len(late)  # new rows aren't chosen


def test_a_file_that_loses_all_its_rows_is_named_and_errors_keep_their_lines(table, tmp_path):
    for site, rows in table.assign(ward=table["site"]).groupby("site"):
        rows.drop(columns="site").to_csv(tmp_path / f"{site}.csv", index=False)
    words = ["data=csv", f"data.path={tmp_path}", "data.where=ward != 'a' & age > 40"]
    run = fedsim.run([*words, "data.formula=ill ~ age"])
    assert run.clients["client"].tolist() == ["b", "c"]
    assert "data.where leaves no row of these clients: a." in run.summary["warnings"]
    own = table[table["site"] == "b"].reset_index()
    line = own.query("age > 40 and start == 0").index[0] + 2
    with pytest.raises(fedsim.InputError, match=rf"b\.csv, line {line}, column start"):
        fedsim.run([*words, "data.formula=ill ~ log(start)"])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("age > 40 and arm == 1", r"data\.where: 'and' is out of place.* &"),
        ("age = 40", r"data\.where: '=' is out of place"),
        ("sex == f", "no column f .*needs quotes"),
        ("sex == 'female'", r"data\.where: sex has no level female\. It has f, m"),
        ("age + 3", "is no condition"),
        ("age > 40 & age < 20", r"none of the \d+ rows that reach it has age < 20"),
        ("age > '2020-01-01'", "holds no dates"),
        ("seen > '01/02/2020'", "is no date"),
        ("seen > 2020-01-01", "Put a date in quotes, as in '2020-01-01'"),
        ("__import__('os') == 1", "can't be used here"),
        ("age %in% 1:1e9", "at most 1,000 values"),
        ("(" * 900 + "age > 1" + ")" * 900, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_condition_is_named(table, where, message):
    with pytest.raises(fedsim.InputError, match=message):
        read(table, "data.formula=visits ~ age", f"data.where={where}")


def test_dates_written_as_numbers_are_never_added_to(table):
    days = table["seen"].dt.strftime("%Y%m%d").astype(int)
    rows, formula = table.assign(first=20190601, last=days), "data.formula=visits ~ age"
    for where in ("last - first + 1 > 366", "last > 20200531"):
        assert len(read(rows, formula, f"data.where={where}").y) == (table["days"] > 365).sum()
    for where in ("last > first + 365", "pmin(last, 20210101) - first > 365"):
        with pytest.raises(fedsim.InputError, match="dates such as 20241231"):
            read(rows, formula, f"data.where={where}")


def test_a_listed_level_may_be_left_out_of_the_cohort_but_not_misspelt(table):
    formula = "data.formula=visits ~ factor(stage, levels=c('III', 'II', '{}'))"
    stage = read(table, formula.format("I"), "data.where=stage != 'I'").x["stage"]
    assert stage.cat.categories.tolist() == ["III", "II"]
    with pytest.raises(fedsim.InputError, match="stage has no level one"):
        read(table, formula.format("one"))


@pytest.mark.parametrize(
    ("given", "options", "levels"),
    [
        ("c(30, 45, 100, 120)", {}, ["(30,45]", "(45,100]"]),
        (
            "c(-Inf, 45, 60, Inf), right=FALSE",
            {"right": False},
            ["[-Inf,45)", "[45,60)", "[60,Inf)"],
        ),
        ("c(30, 60, 84), include.lowest=TRUE", {"include_lowest": True}, ["[30,60]", "(60,84]"]),
        ("c(0, 50, 90), labels=c('young', 'old')", {}, ["young", "old"]),
    ],
)
def test_cut_makes_the_bands_of_pandas_in_their_order(table, given, options, levels):
    bands = read(table, f"data.formula=visits ~ cut(age, {given})").x["cut(age)"]
    breaks = [float(each) for each in given[2 : given.index(")")].split(",")]
    assert bands.cat.categories.tolist() == levels
    assert bands.cat.codes.tolist() == pd.cut(table["age"], breaks, **options).cat.codes.tolist()


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("poly(age, 2, raw=TRUE)", "age + I(age^2)"),
        ("stage/age", "stage + stage:age"),
        ("factor(stage, levels=c('II', 'I', 'III'))", "relevel(stage, 'II')"),
        ("I(stage %in% c('I', 'II'))", "I(stage != 'III')"),
    ],
)
def test_a_short_form_fits_as_its_long_one(table, short, long):
    first, second = (fit(table, f"visits ~ {terms}").coefficients for terms in (short, long))
    assert numbers(first) == approx(numbers(second), 1e-8)


def test_a_few_codes_with_an_open_end_are_categories(table):
    coded = table.assign(children=table["pain"].replace(3, "3+").astype(str))
    assert read(coded, "data.formula=visits ~ children").x["children"].nunique() == 4
