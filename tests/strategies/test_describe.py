"""`fedsim describe`, against pandas."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from tests.support.hospitals import Hospitals
from tests.support.sites import Wire, configure, founded


def cohort():
    rng = np.random.default_rng(0)
    site = np.repeat(["north", "south", "level"], [60, 80, 100])
    table = pd.DataFrame({"site": site, "y": rng.normal(1e6, 2, 240)})
    table["age"] = np.resize([40, 50, 60, np.nan], 240)  # some are exactly the mean
    table["ward"] = np.resize(["p", "q", "q", "r", None], 240)
    return table


@pytest.fixture
def describe(tmp_path):
    def describe(table, *words):
        folder = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        if table is not None:
            table.to_csv(tmp_path / "table.csv", index=False)
            words += (f"data.path={tmp_path}/table.csv", "data.client=site")
        outcome = [] if any("formula" in word for word in words) else ["data.target=y"]
        assert main(["describe", "data=csv", *outcome, f"out={folder}", *words]) == 0
        assert {file.name for file in folder.iterdir()} == {"cohort.csv", "table_one.csv"}
        found = pd.read_csv(folder / "cohort.csv", dtype={"level": str}).fillna({"level": ""})
        return found.set_index(["variable", "level", "site"]).sort_index()

    return describe


def test_many_rare_levels_are_not_named(describe):
    days = pd.date_range("1950-01-01", periods=120).strftime("%Y-%m-%d")
    found = describe(cohort().assign(born=np.resize([*days, *["1900-01-01"] * 120], 240)))
    counts = found.xs("(overall)", level="site").loc["born", "count"]
    assert counts.to_dict() == {"1900-01-01": 120, "(rare levels)": 120}


def test_the_table_matches_pandas(describe, capsys):
    table = cohort()
    found = describe(table)
    assert "50.00 ± 8.19" in capsys.readouterr().out and not found["suppressed"].any()
    for site, rows in [("(overall)", table), *table.groupby("site")]:
        own = found.xs(site, level="site")
        assert own.loc[("(rows)", ""), "count"] == len(rows)
        for name in ("y", "age"):
            figures = own.loc[(name, ""), ["count", "mean", "std"]].astype(float)
            np.testing.assert_allclose(figures, rows[name].agg(["count", "mean", "std"]))
        assert own.loc[("age", "(missing)"), "count"] == rows["age"].isna().sum()
        shares = rows["ward"].fillna("(missing)").value_counts(normalize=True)
        assert own.loc["ward", "share"].to_dict() == pytest.approx(shares.to_dict())
    pd.testing.assert_frame_equal(describe(table, "runtime.nodes=2"), found)


def test_a_formula_picks_the_columns_and_the_complete_rows(describe):
    found = describe(cohort(), "data.formula=y ~ log(age)")
    assert set(found.index.get_level_values("variable")) == {"(rows)", "y", "log(age)"}
    assert found.loc[("log(age)", "", "(overall)"), "count"] == 180


def test_small_counts_show_neither_in_a_mean_nor_in_a_small_site(describe):
    table = cohort()
    table["flag"] = (np.arange(240) < 2) | (np.arange(240) > 100)
    table["flag"] = table["flag"].astype(int)
    table["rare"] = np.where((np.arange(240) < 2) | (np.arange(240) > 200), np.arange(240), np.nan)
    table.loc[239, "site"] = "tiny"
    found = describe(table)
    sizes = found.loc[("(rows)", ""), "count"].to_dict()
    assert sizes == {"(overall)": 240, "(2 smallest sites)": 61, "south": 80, "level": 99}
    assert not found["count"].between(1, 4).any()
    assert found[found["suppressed"]][["count", "share"]].isna().all(axis=None)
    assert found.loc["flag", "mean"].isna().all() and found.loc["flag", "suppressed"].sum() == 4
    # The mean of the two rows would follow from the overall one and the other sites'.
    means = found.loc[("rare", ""), "mean"]
    assert np.isnan(means["(2 smallest sites)"]) and means[["(overall)", "level"]].isna().any()
    assert not describe(table, "strategy.min_cell=1")["suppressed"].any()


def test_a_site_that_keeps_its_clients_to_itself_is_one_column(describe, tmp_path, monkeypatch):
    table = cohort()
    wire = Wire(founded(tmp_path / "cluster", "127.0.0.1:8443", ["a", "b"], 9091))
    wire.plug_in(monkeypatch)
    for site, rows in (("a", table[:140]), ("b", table[140:])):
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
        configure(
            wire.cluster.bundle(site), data={"path": f"{tmp_path}/{site}.csv", "client": "site"}
        )
    words = "runtime=flower", f"runtime.cluster={wire.cluster.folder}"
    sizes = describe(None, *words).loc[("(rows)", ""), "count"]
    assert sorted(sizes) == [100, 140, 240]

    configure(wire.cluster.bundle("a"), allow_rows=True)
    wire.restart("a")
    pd.testing.assert_frame_equal(describe(None, *words), describe(table))


def test_sites_describe_groups_by_categories_alone(describe, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    levels = {"y": ["no", "yes"], "arm": ["drug", "placebo"], "sex": ["F", "M"]}
    table = pd.DataFrame({name: rng.choice(each, 600) for name, each in levels.items()})
    sites = {"a": table[:200], "b": table[200:400], "c": table[400:]}
    hospitals = Hospitals(tmp_path, sites, monkeypatch)
    found = describe(None, *hospitals.words(), "data.formula=y ~ arm + sex", "strategy.by=arm")
    counts = found.loc["sex"].reset_index().pivot(index="level", columns="group", values="count")
    expected = pd.crosstab(table["sex"], table["arm"])
    assert counts[levels["arm"]].to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("privacy=bisr", "no effect"),
        ("strategy=glm", "no effect"),
        ("data.test_fraction=0.2", "all rows"),
        ("strategy.min_cell=5000", "fewer rows"),
        ("data=mixture", "named columns"),
    ],
)
def test_refusals(word, message, tmp_path, capsys):
    assert main(["describe", word, f"out={tmp_path}/out"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("by", [[], ["strategy.by=arm"]])
def test_a_column_that_is_empty_in_the_cohort_is_all_missing(by):
    table = cohort().assign(sex=np.resize(["f", "m"], 240), arm=np.resize(["a", "b", "c"], 240))
    table.loc[table["sex"] == "m", ["age", "ward"]] = np.nan
    with fedsim.connect(["data.client=site", "data.where=sex == 'm'"], data=table) as study:
        found = study.describe(*by).drop_duplicates(["variable", "level"]).set_index("variable")
    lines = found.loc[["age", "ward"], ["level", "count"]].values.tolist()
    assert lines == [["(missing)", 120]] * 2
