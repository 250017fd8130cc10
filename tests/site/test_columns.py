"""A draft of a site's columns, their conversion, and what a formula may make of them."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml

import fedsim
from fedsim.cli import main
from fedsim.config.overrides import compose
from fedsim.site.allowed import config_at
from fedsim.site.published import publish
from fedsim.site.settings import Site
from tests.support.helpers import coefficients
from tests.support.hospitals import Hospitals, patients
from tests.support.sites import configure, founded

ROWS = 120


@pytest.fixture
def drafted(tmp_path):
    def draft(table, save=lambda table, path: table.to_csv(path, index=False)):
        save(pd.DataFrame(table), tmp_path / "a.csv")
        return founded(tmp_path, "127.0.0.1:1", ["a"], files=tmp_path).bundle("a")

    return draft


def settings(bundle):
    return yaml.safe_load((bundle / "site.yaml").read_text())


def test_the_draft_leaves_out_ids_names_dates_and_free_text(drafted):
    rng, count = np.random.default_rng(0), np.arange(ROWS)
    hidden = {
        "Patient ID": rng.permutation(ROWS) * 7,
        "row": count + 1,
        "ticket": 10**8 + rng.integers(0, 10**8, ROWS),
        "lastName": [f"n{n}" for n in count],
        "seen": pd.date_range("2020-01-01", periods=ROWS).strftime("%d/%m/%Y"),
        "left": pd.date_range("2020-01-01", periods=ROWS).strftime("%Y%m%d"),
        "story": [f"fell on day {n}" for n in count],
        "postcode": rng.choice(["AB1", "AB2"], ROWS),
    }
    shown = {
        "patient_age": rng.integers(20, 90, ROWS),
        "drug_name": rng.choice(["no", "yes", "1e5"], ROWS),
        "ward_id": rng.integers(1, 4, ROWS),
        "children": rng.poisson(2.5, ROWS),
        "cost: in $": rng.normal(0, 0.01, ROWS),
        "#true": rng.choice([True, False], ROWS),
    }
    hidden |= {
        "admitted": np.r_[0, rng.integers(43_000, 45_000, ROWS - 1)],  # as a spreadsheet has them
        "born": rng.uniform(9_000, 38_000, ROWS),
        "since": 86_400 * rng.integers(11_000, 12_000, ROWS),
        "case_no": rng.integers(1_000, 10**6, ROWS),
        "mobile": rng.integers(7 * 10**9, 8 * 10**9, ROWS)[count % 100],
        "lat": rng.normal(51, 0.1, ROWS),
        "seen_by": rng.choice(["Dr Chu", "Mr. Abbott"], ROWS),
    }
    shown |= {
        "grams": rng.normal(3_400, 500, ROWS).round(),
        "pay": rng.normal(30_000, 5_000, ROWS).round(-2),
    }
    bundle = drafted(hidden | shown)
    stored = settings(bundle)
    assert list(stored["columns"]) == list(shown) and stored["person"] is None
    assert stored["columns"]["patient_age"] == {"kind": "number", "cuts": {"every": 5}}
    assert stored["columns"]["ward_id"]["levels"] == [1, 2, 3]
    assert "levels" not in stored["columns"]["children"]  # its rare counts would be blanked
    assert all(f"# {name} is left out" in (bundle / "site.yaml").read_text() for name in hidden)
    table = publish(Site.open(bundle)).table(None)
    assert len(table) == ROWS and table.notna().all(axis=None)
    assert table["drug_name"].nunique() == 3


@pytest.mark.parametrize(
    ("name", "values", "is_person"),
    [
        ("subject", np.arange(ROWS) // 3, True),
        ("PatientID", np.r_[0, np.arange(ROWS - 1)], True),
        ("name", [f"n{n // 3}" for n in range(ROWS)], True),
        ("who", [f"n{n // 3}" for n in range(ROWS)], True),
        ("who", [f"n{n // 3 if n < 45 else n}" for n in range(ROWS)], True),
        ("Fall", 10**6 + 7919 * (np.arange(ROWS) // 3), True),
        ("mrn", np.r_[np.nan, np.arange(1, ROWS) // 3], True),
        ("name", ["n0", *(f"n{n}" for n in range(ROWS - 1))], False),  # namesakes
        ("county", [f"n{n % 37}" for n in range(ROWS)], False),
    ],
)
def test_the_draft_finds_the_person(drafted, name, values, is_person):
    rng = np.random.default_rng(0)
    table = {name: values, "age": rng.integers(20, 90, 40).repeat(3), "y": rng.normal(size=ROWS)}
    stored = settings(drafted(table))
    assert stored["person"] == (name if is_person else None) and name not in stored["columns"]


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_table(drafted, tmp_path):
    def save(table, path):
        path.write_text("Patients\n\n" + table.to_csv(sep=";", decimal=",", index=False), "utf-16")

    table = patients(0, ROWS)
    found = publish(Site.open(drafted(table, save))).table(None).astype({"ward": str})
    pd.testing.assert_frame_equal(found, table.drop(columns="id"), check_dtype=False)


@pytest.mark.slow
def test_sites_whose_files_differ_agree_without_editing_them(tmp_path, monkeypatch):
    alike = {
        site: patients(seed).assign(sex=np.resize(["f", "m", "m"], 200))
        for seed, site in enumerate("abc")
    }
    b = alike["b"].rename(columns={"age": "Months", "sex": "Gender"})
    b = b.assign(Months=b["Months"] * 12, Gender=b["Gender"].map({"f": 2, "m": 1}))
    b = b.assign(smoker=b["smoker"].map({0: "N", 1: "Y"}), sbp=b["sbp"] - 100)
    hospitals = Hospitals(tmp_path, alike | {"b": b}, monkeypatch)
    path = hospitals.cluster.bundle("b") / "site.yaml"
    columns = """columns:
  Months: {kind: number, rename: age, multiply: 0.08333333333333333}
  Gender: {kind: category, rename: sex, recode: {1: m, 2: f}, levels: [f, m]}
  smoker: {kind: number, recode: {N: 0, Y: 1}, levels: [0, 1]}
  sbp: {kind: number, add: 100}
"""
    path.write_text(re.sub(r"(?m)^columns:\n(  .*\n)+", columns, path.read_text()))
    found = coefficients(hospitals.fit("sbp ~ age + sex + smoker"))["estimate"]
    pooled = pd.concat(alike.values())
    x = np.column_stack([np.ones(600), pooled["age"], pooled["sex"] == "m", pooled["smoker"]])
    np.testing.assert_allclose(found, np.linalg.lstsq(x, pooled["sbp"])[0])


def test_levels_keep_their_spelling_and_order_and_dates_give_days(drafted):
    days = pd.date_range("2020-01-13", periods=ROWS)
    table = {"pain": np.resize(["yes", "no", "off"], ROWS), "start": days.strftime("%d.%m.%Y")}
    bundle = drafted(table)
    columns = "columns:\n  pain: {kind: category, recode: {off: no}, levels: [yes, no]}\n"
    columns += "  start: {kind: date}\n"
    path = bundle / "site.yaml"
    path.write_text(re.sub(r"(?m)^columns:\n(  .*\n)+", columns, path.read_text()))
    found = publish(Site.open(bundle)).table(None)
    assert found["pain"].value_counts(sort=False).to_dict() == {"yes": 40, "no": 80}
    assert found["start"].tolist() == (days - pd.Timestamp(0)).days.tolist()


def test_a_spreadsheets_numbers_are_dates_once_their_first_day_is_given(drafted):
    bundle = drafted({"seen": 43_831 + np.arange(ROWS), "sex": np.resize(["f", "m"], ROWS)})
    configure(bundle, columns={"seen": {"kind": "date"}})
    with pytest.raises(fedsim.InputError, match="add: -25569"):
        publish(Site.open(bundle))
    configure(bundle, columns={"seen": {"kind": "date", "add": -25_569}})
    days = pd.date_range("2020-01-01", periods=ROWS) - pd.Timestamp(0)
    assert publish(Site.open(bundle)).table(None)["seen"].tolist() == days.days.tolist()


@pytest.mark.slow
def test_a_condition_means_the_same_at_all_sites_or_the_analyst_is_told(tmp_path, monkeypatch):
    alike = {
        site: patients(seed)[["sbp", "smoker", "hiv", "died", "ward"]]
        for seed, site in enumerate("abc")
    }
    c = alike["c"].astype({"smoker": bool}).replace({"ward": {"a": "A", "b": "B"}})
    c = c.assign(hiv=c["hiv"] + 1, died=c["died"].map({0: "no", 1: "yes"}))
    hospitals = Hospitals(tmp_path, alike | {"c": c}, monkeypatch)
    for formula, words, message in [
        ("sbp ~ smoker", "", "smoker has 0, 1 at a, b; False, True at c.*`recode`"),
        ("sbp ~ I(smoker == 'True')", "", "codes differ"),
        ("died ~ sbp", "data.positive=yes", "codes differ"),
        ("sbp ~ 1", "data.where=died==1", "publishes died as words.*`recode`"),
        ("sbp ~ 1", "data.where=ward!='x'", "No site publishes x"),
    ]:
        with pytest.raises(fedsim.InputError, match=message):
            hospitals.fit(formula, words)
    assert {"1", "True"} <= set(hospitals.describe().query("variable == 'smoker'")["level"])
    run = hospitals.fit("sbp ~ 1", "data.where=smoker==1&hiv==1&ward!='a'")
    doubted = re.findall(r"same at each site, as (\w+)", str(run.summary["warnings"]))
    assert doubted == ["hiv", "ward"]
    rows = hospitals.published().query("smoker in [1, 'True'] and hiv == 1 and ward != 'a'")
    assert coefficients(run)["estimate"].item() == pytest.approx(rows["sbp"].mean())


def test_a_far_outlier_is_blanked(drafted):
    table = patients(0).drop(columns="id")
    table.loc[3, "sbp"] = 99_999
    assert publish(Site.open(drafted(table))).table(None)["sbp"].max() < 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": None}, "join` again, which writes a draft"),
        ({"columns": ["age"]}, "a line for each column"),
        ({"columns": {"age": "number"}}, "must say what it is"),
        ({"columns": {"age": {"kind": "numbr"}}}, "columns.age.kind"),
        ({"columns": {"age": {"kind": "number", "cut": [1]}}}, "Did you mean columns.age.cuts"),
        ({"columns": {"ward": {"kind": "category"}}}, "List those to publish"),
        ({"columns": {"ward": {"kind": "category", "levels": ["a"], "add": 1}}}, "no use for add"),
        ({"columns": {"ward": {"kind": "number"}}}, "not a plain number"),
        ({"columns": {"ward": {"kind": "number", "recode": {"a": 1}}}}, "but has b"),
        ({"columns": {"agee": {"kind": "number"}}}, "Did you mean age"),
        ({"columns": {n: {"kind": "number", "rename": "x"} for n in ("age", "sbp")}}, "Rename one"),
        ({"person": "age"}, "is the person"),
        ({"person": "nobody"}, "no column nobody"),
        ({"person": "id", "columns": "all"}, "needs a published table"),
        ({"data": {"split": "last:days"}}, "can't have data.split"),
        ({"barred": ["anna"]}, "Did you mean ana"),
        ({"min_cell": 500}, "No row can be published"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_before_any_run(drafted, capsys, change, message):
    bundle = drafted(patients(0))
    configure(bundle, **change)
    assert main(["cluster", "check", str(bundle)]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    patients(0).to_csv(folder / "a.csv", index=False)
    bundle = founded(folder, "127.0.0.1:1", ["a"], files=folder).bundle("a")
    tree = compose(["data=csv", "data.formula=sbp~age"])

    def config(formula):
        data = tree["data"] | {"formula": formula, "target": re.search(r"sbp|died", formula)[0]}
        return config_at(Site.open(bundle).for_run(tree), tree | {"data": data})

    return config


@pytest.mark.parametrize(
    "term",
    [
        "I((age - 50) / 10) + I(((age - 50) / 10)^2) + I(-bmi)",
        "log(age) + sqrt(bmi / 10) + log(days + 1) + I(log(bmi)^2) + I(bmi^-1)",
        "I(age >= 65 & age < 80) + I(65 > age) + I(!smoker) + I(ward == 'a') + I(hiv > 0.3)",
        "factor(smoker) * relevel(ward, 'b') + I(days - age) + offset(log(days / 365.25))",
        "ns(age, knots=c(50, 65), Boundary.knots=c(30, 85))",
    ],
)
def test_an_ordinary_term_is_taken(site, term):
    assert site(f"sbp ~ {term}").data.parsed_formula.terms


@pytest.mark.parametrize(
    "term",
    [
        *("I(age * hiv)", "I(age + 1000 * hiv)", "I(age / bmi)", "I(age^9)", "I(2^age)"),
        *("I(1 / (age - 91))", "I((age - 91)^-2)", "log(age - 30)", "log(log(age))"),
        *("sqrt(90 - age)", "I(sqrt(age^2))", "I((age^3)^3)", "I(age * 1e300)", "I(age + 1e15)"),
        *("I(age * 1e-5 * 1e-5)", "I(age > bmi)", "I(age > 65 & hiv == 1)", "I(age * 2 > 131)"),
        *("I(age > 66)", "I(!age)", "I(age * (age > 65))", "offset(50 * age)", "factor(age)"),
        *("ns(age, knots=83, Boundary.knots=c(30, 85))", "I(age == '91')", "I(log(age) > 5)"),
    ],
)
def test_arithmetic_that_could_pick_out_a_row_is_refused(site, term):
    with pytest.raises(fedsim.InputError, match=r"doesn't take|no cut|no levels"):
        site(f"sbp ~ {term}")


def visits(people=24):
    person = np.repeat(np.arange(people), 8)
    return person, {
        "age": 30 + 2 * person,
        "sbp": np.random.default_rng(0).normal(size=len(person)),
    }


@pytest.mark.parametrize("name", ["pt_name", "Nachname", "who"])
def test_the_names_of_a_few_patients_are_not_published(drafted, name):
    person, table = visits()
    stored = settings(drafted({name: [f"Ann {chr(65 + n)}son" for n in person]} | table))
    assert stored["person"] == name and name not in stored["columns"]


def test_the_person_is_the_id_that_joins_the_most_rows(drafted):
    person, table = visits(40)
    rows = np.arange(len(person))
    others = {"first_name": [f"n{n % 15}" for n in person], "study_id": rows % 2}
    bundle = drafted(others | {"record_no": rows // 2, "patient_id": person} | table)
    assert settings(bundle)["person"] == "patient_id"


def test_slips_in_the_columns_and_the_data_keys_are_named(drafted):
    bundle = drafted({"smoker": [1, 2] * 60, "sex": ["F", "F", "M"] * 40})
    configure(bundle, columns={"sex": {"kind": "category", "levels": ["F", "m"]}})
    assert "sex has M, which its levels lack" in publish(Site.open(bundle)).warnings[0]
    configure(
        bundle, columns={"smoker": {"kind": "number", "recode": yaml.safe_load("{a:0, b:1}")}}
    )
    with pytest.raises(fedsim.InputError, match="Put a space after the colon"):
        publish(Site.open(bundle))
    configure(bundle, data={"where": "consent == 1"})
    with pytest.raises(fedsim.InputError, match="where uses consent"):
        Site.open(bundle)
    configure(bundle, data={"where": None, "person": "id"})
    with pytest.raises(fedsim.InputError, match="out of `data`"):
        Site.open(bundle)


@pytest.mark.slow
def test_a_curve_may_follow_a_cox_fit_though_one_patient_leaves_on_the_day(tmp_path, monkeypatch):
    tables = {name: patients(seed, 400) for seed, name in enumerate("abc")}
    for table in tables.values():
        table.loc[table["days"] == 365, "days"] = 366
        table.loc[0, ["days", "died"]] = 365, 0
    sites = Hospitals(tmp_path, tables, monkeypatch)
    sites.set(allow_rows=True)
    assert len(sites.fit("Surv(days, died) ~ age", "strategy.times=[365]").table("baseline")) == 3
    curve = sites.fit("Surv(days, died) ~ 1", "strategy=km strategy.times=[365]").table("survival")
    assert curve["at_risk"].tolist() == [(sites.published()["days"] > 365).sum()]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"record_no": 2, "patient_name": 8}, "patient_name"),
        ({"study_id": 20, "patient_id": 8}, "patient_id"),
        ({"surname": 16, "patient_id": 8}, "patient_id"),
        ({"region": 20}, None),
    ],
)
def test_the_person_is_neither_a_record_nor_a_group(drafted, columns, expected):
    rows = np.arange(320)
    table = {name: [f"v{n}" for n in rows // each] for name, each in columns.items()}
    assert (
        settings(drafted(table | {"rate": rows // 20 / 7, "x": np.sin(rows)}))["person"] == expected
    )
