"""A whole study at three sites as they come, against a simulation of their published tables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pytest import approx

import fedsim
from fedsim.cli import main
from fedsim.stats.suppression import run_means
from tests.support.hospitals import Hospitals
from tests.support.studies import cohort, fit, numbers

pytestmark = pytest.mark.slow

WHERE = "data.where=age >= 40 & stage %in% c('II', 'III')"
CURVES = "Surv(days, died) ~ arm"


def open_sites(folder, monkeypatch, table):
    tables = {site: rows.drop(columns="site") for site, rows in table.groupby("site")}
    return Hospitals(folder, tables, monkeypatch)


@pytest.fixture
def hospitals(tmp_path, monkeypatch):
    return open_sites(tmp_path, monkeypatch, cohort(rows=2400))


def ask(hospitals, formula, *words):
    return fedsim.run([*hospitals.words(), f"data.formula={formula}", *words])


def test_each_model_equals_its_simulation(hospitals):
    rows = hospitals.published()
    treatment = ask(hospitals, "arm ~ age + stage", WHERE).folder
    for model in [
        ("cbind(hits, tried - hits) ~ cut(age, c(0, 60, Inf)) + arm", "strategy.standardise=arm"),
        ("visits ~ age + sex", "strategy.family=negative_binomial", "data.weights=weight"),
        ("pain ~ poly(age, 2, raw=TRUE)", "strategy.family=ordinal", "strategy.against=pain ~ 1"),
        ("pain ~ age", "strategy.family=multinomial", "data.weights=times"),
        ("ill ~ age + arm + (1 | client)", "strategy.points=7"),
        ("Surv(start, days, died) ~ age + arm + strata(sex)", "strategy.times=[365]"),
        ("Surv(days, died) ~ arm", f"data.weights={treatment}"),
        ("Surv(days, died) ~ age + arm", "strategy=meta"),
    ]:
        found, expected = ask(hospitals, *model, WHERE), fit(rows, *model, WHERE)
        assert "secure" in found.summary
        names = {path.stem for path in expected.folder.glob("*.csv")}
        for name in sorted(names - {"clients", "missing", "score_calibration"}):
            pd.testing.assert_frame_equal(
                found.table(name), expected.table(name), rtol=1e-4, obj=name
            )


def test_errors_go_by_each_sites_own_person(tmp_path, monkeypatch):
    table = cohort(rows=900).assign(patient_id=np.arange(900) // 3)
    hospitals = open_sites(tmp_path, monkeypatch, table)
    found = ask(hospitals, "ill ~ age", "data.person=person")
    expected = fit(table.loc[kept(hospitals, table)], "ill ~ age", "data.person=patient_id")
    assert numbers(found.coefficients) == approx(numbers(expected.coefficients), 1e-8)
    with pytest.raises(fedsim.InputError, match="doesn't know people by stage"):
        ask(hospitals, "ill ~ age", "data.person=stage")


def kept(hospitals, table):
    rows = hospitals.published().dropna(subset=["ill", "age"])
    return rows.index + rows["site"].map(table.reset_index().groupby("site")["index"].min())


def counted(rows, times):
    bands = pd.cut(rows["days"], [0, *times])
    return pd.crosstab([rows["arm"], bands], rows["died"])[[0, 1]].to_numpy(copy=True)


def test_a_curve_is_the_life_table_of_the_pooled_rows(hospitals):
    with pytest.raises(fedsim.InputError, match=r"needs the times.*strategy\.times="):
        ask(hospitals, CURVES, "strategy=km")
    run = ask(hospitals, CURVES, "strategy=km", "strategy.times=[180,365,730]")
    rows, found = hospitals.published(), run.table("survival")
    assert found[["censored", "events"]].values.tolist() == counted(rows, [180, 365, 730]).tolist()
    left, level = (rows["arm"] == 0).sum(), 1
    for (censored, events), survival in zip(
        counted(rows, [180, 365, 730]), found["survival"][:3], strict=False
    ):
        level *= 1 - events / (left - censored / 2)
        left -= censored + events
        assert survival == approx(level)
    exact = fit(rows, CURVES, "strategy=km", "strategy.times=[180,365,730]")
    assert found["survival"].tolist() == approx(
        exact.table("survival")["survival"].tolist(), abs=0.02
    )
    assert run.table("tests").values[0, 1] == approx(exact.table("tests").values[1, 1])
    assert run.summary["result"]["on_a_grid"]


def test_a_few_people_in_an_interval_are_counted_in_its_neighbour(tmp_path, monkeypatch):
    table = cohort(rows=900)[["site", "days", "died", "arm"]].query("died == 1 or days > 180")
    early = pd.DataFrame({"site": ["a", "b"], "days": 50, "died": 0, "arm": 1})
    hospitals = open_sites(tmp_path, monkeypatch, pd.concat([table, early]))
    run = ask(hospitals, CURVES, "strategy=km", "strategy.times=[180,730]")
    expected = counted(hospitals.published(), [180, 730])
    assert expected[2, 0] == 2
    expected[2:, 0] += [-2, 2]
    assert run.table("survival")[["censored", "events"]].values.tolist() == expected.tolist()
    assert any("neighbouring interval" in each for each in run.summary["warnings"])


@pytest.mark.parametrize("method", ["km", "cox"])
def test_two_times_that_differ_by_a_few_events_are_refused(hospitals, method):
    deaths = hospitals.published("a").query("died == 1 and days > 365")["days"]
    ask(hospitals, CURVES, f"strategy={method}", "strategy.times=[365]")
    with pytest.raises(fedsim.InputError, match=r"an interval of strategy\.times would single out"):
        ask(hospitals, CURVES, f"strategy={method}", f"strategy.times=[{deaths.min() + 0.5}]")


def test_the_cohort_by_treatment_hides_only_the_line_of_a_small_cell(tmp_path, monkeypatch):
    table = cohort(rows=1500)[["site", "age", "sbp", "arm", "sex"]]
    table["rare"] = (table["arm"] == 0) & (table.index % 5 == 0) | (
        table.index == table["arm"].idxmax()
    )
    hospitals = open_sites(tmp_path, monkeypatch, table)
    found = hospitals.describe("strategy.by=arm data.where=age>=40")
    with fedsim.connect("data.client=site", data=hospitals.published()) as study:
        expected = study.describe("strategy.by=arm", "data.where=age >= 40")
    hidden = found["variable"] == "rare"
    assert found[hidden]["count"].isna().tolist() == [False, True, True] * 2
    quartiles = ["lower_quartile", "median", "upper_quartile"]
    pd.testing.assert_frame_equal(*(t[~hidden].drop(columns=quartiles) for t in (found, expected)))
    assert found[quartiles].values == approx(expected[quartiles].values, abs=1, nan_ok=True)


@pytest.mark.parametrize("by", [[], ["strategy.by=arm"]])
@pytest.mark.parametrize("where", ["age<60", "age>=60"])
def test_a_level_that_is_rare_on_one_side_of_a_criterion_costs_one_sites_column(
    tmp_path, monkeypatch, capsys, by, where
):
    table = cohort(rows=900)[["site", "stage", "age", "arm", "sex"]]
    young = table.query("site == 'b' and stage == 'III' and age < 60").index
    table.loc[young[2:], "stage"] = "II"
    hospitals = open_sites(tmp_path, monkeypatch, table)
    hospitals.describe()  # from which the older patients' table could be subtracted
    found = hospitals.describe(" ".join([f"data.where={where}", *by]))
    assert "Site b gives no stage for this cohort" in capsys.readouterr().err
    rows = hospitals.published().query(where)
    stages = rows["stage"].mask(rows["site"] == "b").fillna("(missing)")
    counts = found.drop_duplicates(["variable", "level"]).set_index(["variable", "level"])["count"]
    assert counts["stage"].to_dict() == stages.value_counts().to_dict()
    assert counts["sex"].to_dict() == rows["sex"].value_counts().to_dict()


def test_a_level_that_is_rare_in_the_cohort_at_every_site(tmp_path, monkeypatch):
    table = cohort(rows=900)[["site", "stage", "age", "sex"]]
    young = table.query("stage == 'III' and age < 60")
    table.loc[young.index.difference(young.groupby("site").head(2).index), "stage"] = "II"
    hospitals = open_sites(tmp_path, monkeypatch, table)
    found = hospitals.describe("data.where=age<60").set_index("variable")
    assert found.loc[["stage"], "level"].tolist() == ["(missing)"]
    assert found.loc["age", "mean"] == approx(hospitals.published().query("age < 60")["age"].mean())
    with fedsim.connect([*hospitals.words(), "data.where=age<60"]) as study:
        merged = study.describe("data.formula=age ~ I(stage == 'I')")
    assert merged["count"].notna().all() and "(missing)" not in merged["level"].tolist()


def test_quartiles_rest_on_runs_of_five():
    values = np.random.default_rng(0).normal(size=23)
    means = run_means(values, 5, 0)
    assert np.unique(means, return_counts=True)[1].min() >= 5 and means.sum() == approx(
        values.sum()
    )
    assert run_means(values[:4], 5, 7).tolist() == [7] * 4


def test_a_site_with_a_small_cell_gives_no_estimates_and_the_others_go_on(tmp_path, monkeypatch):
    table = cohort(rows=900)[["site", "age", "arm", "ill"]]
    rare = table.query("site == 'b' and arm == 1 and ill == 1").index[2:]
    hospitals = open_sites(tmp_path, monkeypatch, table.drop(rare))
    run = ask(hospitals, "ill ~ arm", "strategy=meta")
    assert run.table("sites").dropna(subset="estimate")["site"].unique().tolist() == ["a", "c"]
    assert any("left out: b." in each for each in run.summary["warnings"])


def test_a_site_takes_only_conditions_that_it_can_judge(tmp_path, monkeypatch):
    table = cohort(rows=900)[["site", "age", "sbp", "ill", "days"]]
    table["age"] = table["age"].replace(65, 66).mask(table.index.isin([3, 4]), 65)
    table["seen"] = (pd.Timestamp("2019-06-01") + pd.to_timedelta(table["days"], "D")).astype(str)
    hospitals = open_sites(tmp_path, monkeypatch, table)
    columns = yaml.safe_load((hospitals.cluster.bundle("a") / "site.yaml").read_text())["columns"]
    hospitals.set(columns=columns | {"seen": {"kind": "date"}})
    run = ask(hospitals, "ill ~ sbp", "data.where=seen >= '2020-01-01' & age > 65")
    expected = [
        900,
        *(len(table.query(q)) for q in ("seen >= '2020'", "seen >= '2020' and age > 65")),
    ]
    assert run.table("flow")["remaining"][:3].tolist() == expected
    for where, message in {
        "age >= 65 & seen >= '2020-01-01'": "fewer than 5 people",
        "age > 63": "no cut of age at 63",
        "age * sbp > 5000": "doesn't take",
        "seen > '2020-01-17'": "first or the last day of a month",
        "bmi > 20": "doesn't publish a column bmi",
    }.items():
        if where.startswith("age >= 65"):
            ask(hospitals, "ill ~ sbp", "data.where=age > 65")
        with pytest.raises(fedsim.InputError, match=message):
            ask(hospitals, "ill ~ sbp", f"data.where={where}")
    private = ["privacy=gaussian", "privacy.trust=distributed"]
    private.append("data.public={sbp:{low:60,high:200},ill:[0,1]}")
    with pytest.raises(fedsim.InputError, match="its operator sets that key"):
        ask(hospitals, "ill ~ sbp", "data.where=age > 65", *private)
    hospitals.set(columns="all")
    with pytest.raises(fedsim.InputError, match="its operator sets that key"):
        ask(hospitals, "ill ~ sbp", "data.where=age > 65")


def test_the_analysts_tutorial_runs_at_sites_as_it_does_in_a_simulation(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tutorials/analyst.md").read_text()
    making, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(making + script, simulated := {})
    tables = {path.stem: pd.read_csv(path) for path in Path("hospitals").iterdir()}
    words = Hospitals(tmp_path / "sites", tables, monkeypatch).words()
    exec(re.sub("SITES = .*", f"SITES = {words}", script), real := {})
    for run, name in [("cox", "proportional_hazards"), ("cox", "flow"), ("by_site", "sites")]:
        pd.testing.assert_frame_equal(real[run].table(name), simulated[run].table(name), rtol=1e-6)
    assert real["by_site"].summary["warnings"] == simulated["by_site"].summary["warnings"]
    assert main(["report", "runs"]) == 0
    shown = Path("runs/report.html").read_text()
    for title in ("The cohort", "km: Surv", "Test of proportional", "own fit", "each step left"):
        assert title in shown
    assert shown.count("<img") == 6 and "test_mse" not in shown
