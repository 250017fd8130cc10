"""An open study, against a fresh `fedsim.run` or `fedsim describe` with the same words."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.base.errors import NodeLost
from fedsim.cli import main
from fedsim.engine.experiment import resume
from tests.support.helpers import assert_same_model

WORDS = ["data=csv", "data.path=t.csv", "data.client=site"]
PUBLIC = "data.public={age:{low:0,high:100},y:{low:-10,high:20}}"
FITS = [
    ("y ~ age",),
    ("y ~ age * sex + log(dose)",),  # its complete rows are fewer
    ("ill ~ dose + factor(code)", "data.na_values.dose=[1]"),
    ("y ~ age + (1 | ward)", "data.client=ward"),
    ("Surv(days, ill) ~ age + strata(site)",),
    ("y ~ age", "strategy=fedavg", "rounds=2", "seed=3", "data.test_fraction=0.3"),
    ("y ~ age", "privacy=gaussian", "privacy.epsilon=4", "privacy.noise_source=seed", PUBLIC),
    (None, "data.target=sex", "data.features=[age,dose]", "strategy=glm", "runtime.nodes=2"),
    ("y ~ age + code",),
]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, n = np.random.default_rng(0), 240
    age, ward = rng.normal(50, 10, n).round(1), rng.integers(0, 8, n)
    table = pd.DataFrame(
        {
            "site": np.repeat([*"abc"], n // 3),
            "ward": ward,
            "age": age,
            "sex": rng.choice(["f", "m"], n),
            "dose": np.where(rng.random(n) < 0.1, np.nan, rng.integers(1, 30, n)),
            "code": rng.choice(["01", "2", "30"], n),
            "days": rng.integers(1, 400, n),
            "ill": rng.integers(0, 2, n),
            "y": (age / 10 + ward / 4 + rng.normal(size=n)).round(3),
        }
    )
    table.to_csv("t.csv", index=False)
    return table


def fresh(words, formula, *more, data=None):
    return fedsim.run([*words, *([f"data.formula={formula}"] if formula else []), *more], data)


def assert_same(found, wanted):
    assert found.folder != wanted.folder and found.config == wanted.config
    assert found.summary | {"timing": 0} == wanted.summary | {"timing": 0}
    assert_same_model(found, wanted, 0)
    for file in wanted.folder.glob("*.csv"):
        assert (found.folder / file.name).read_bytes() == file.read_bytes()


@pytest.mark.slow
def test_each_fit_is_that_of_a_fresh_run():
    with fedsim.connect(WORDS) as study:
        for fit in FITS:
            assert_same(study.fit(*fit), fresh(WORDS, *fit))


def test_a_fit_has_its_own_complete_rows_and_the_file_is_parsed_once(table, monkeypatch):
    parse, parsed = pd.read_csv, []
    with monkeypatch.context() as patch, fedsim.connect(WORDS) as study:
        patch.setattr(pd, "read_csv", lambda *a, **k: parsed.append(a) or parse(*a, **k))
        runs = study.fit("y ~ dose"), study.fit("y ~ age"), study.fit("age ~ days")
    assert len(parsed) == 1
    for run, names in zip(runs, (["dose", "y"], ["age", "y"], ["days", "age"]), strict=True):
        line = np.polyfit(*table[names].dropna().to_numpy().T, 1)
        np.testing.assert_allclose(run.coefficients["estimate"], line[::-1], rtol=1e-7)


@pytest.mark.parametrize("name", ["titled.csv", "t.parquet", "t.xlsx", "t.dta", "sites.d"])
@pytest.mark.slow
def test_the_files_may_go_once_a_study_is_open(table, name):
    path = Path("data", name)
    path.parent.mkdir()
    if name == "titled.csv":  # only a fit's own columns tell its header from the title
        path.write_text("One;two;three;4;5;6;7;8;9\n" + table.to_csv(sep=";", index=False))
    elif name == "sites.d":
        path.mkdir()
        for site, rows in table.groupby("site"):
            rows.to_csv(path / f"{site}.csv", index=False)
    else:
        writer = {"t.parquet": "to_parquet", "t.xlsx": "to_excel", "t.dta": "to_stata"}[name]
        getattr(table, writer)(path)
    words = ["data=csv", f"data.path={path}", *WORDS[2:] * path.is_file()]
    wanted, study = fresh(words, "y ~ age + sex"), fedsim.connect(words)
    shutil.rmtree("data")
    assert_same(study.fit("y ~ age + sex"), wanted)


def test_later_edits_to_a_dataframe_change_nothing(table):
    wanted, study = (
        fresh(WORDS[2:], "y ~ age", data=table),
        fedsim.connect("data.client=site", table),
    )
    table.loc[:100, "age"] = 0.0
    del table["y"]
    assert_same(study.fit("y ~ age"), wanted)


def test_arrays_are_held_and_stay_as_they_were_read():
    words = ["data=mixture", "data.clients=6", "data.test_fraction=0", "strategy=local"]
    study, wanted = fedsim.connect(words), fedsim.run(words)
    study.fit(None, "data.scale=unit_rows")  # a node encodes its array in place
    assert_same(study.fit(), wanted)
    with pytest.raises(fedsim.InputError, match=r"data\.clients can't change"):
        study.fit(None, "data.clients=7")


def test_a_fit_opens_predicts_and_resumes_from_another_folder(table, tmp_path, monkeypatch):
    words = [*WORDS, "strategy=fedavg"]
    study, wanted = fedsim.connect(words), fresh(words, "y ~ age", "rounds=4", "evaluate_every=1")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    study.fit("y ~ age", "rounds=2", "evaluate_every=1", "out=short")
    assert_same_model(resume("short", ["rounds=4"]), wanted, 0)
    pd.testing.assert_frame_equal(fedsim.load("short").predict(table), wanted.predict(table))


def test_new_nodes_get_the_held_rows():
    losses = [NodeLost("A node died.")]

    def lose_a_node(line):
        if losses:
            raise losses.pop()

    study, wanted = fedsim.connect(WORDS), fresh(WORDS, "ill ~ age")
    Path("t.csv").unlink()
    assert_same_model(study.fit("ill ~ age", on_round=lose_a_node), wanted, 0)


def test_a_refused_or_failed_fit_leaves_the_study_usable():
    def fail(line):
        raise ZeroDivisionError

    with fedsim.connect(WORDS) as study:
        for word in ("data.path=u.csv", "data.decimal=comma", "data.header_line=2", "data=npz"):
            with pytest.raises(fedsim.InputError, match=rf"^{word.split('=')[0]} .*fedsim.connect"):
                study.fit("y ~ age", word)
        with pytest.raises(fedsim.InputError, match=r"^runtime can't change"):
            study.fit("y ~ age", "runtime=flower")
        with pytest.raises(fedsim.InputError, match="no column weight"):
            study.fit("y ~ weight")
        with pytest.raises(ZeroDivisionError):
            study.fit("ill ~ age", on_round=fail)
        assert_same(study.fit("ill ~ age", "data.path=t.csv"), fresh(WORDS, "ill ~ age"))
    with pytest.raises(fedsim.InputError, match="closed"):
        study.fit("y ~ age")


@pytest.mark.parametrize(
    ("word", "message"),
    [("out=runs/a", "give `out` to fit"), ("data.path=u.csv", "u.csv"), ("sed=1", "seed")],
)
def test_bad_words_are_refused_on_connecting(word, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.connect([*WORDS, word])


def test_the_cohort_is_that_of_the_command():
    assert main(["describe", *WORDS, "strategy.min_cell=12", "out=cohort"]) == 0
    study = fedsim.connect([*WORDS, "strategy=fedavg", "strategy.lr=0.1", "data.test_fraction=0.3"])
    found = study.describe("strategy.min_cell=12")
    wanted = pd.read_csv("cohort/cohort.csv")
    pd.testing.assert_frame_equal(found[["variable", "site"]], wanted[["variable", "site"]])
    numbers = ["count", "share", "mean", "std", "suppressed"]
    np.testing.assert_allclose(found[numbers].astype(float), wanted[numbers].astype(float))
    assert found["suppressed"].any() and not Path("runs").exists()


def test_a_private_study_gives_no_exact_cohort():
    with pytest.raises(fedsim.InputError, match="adds no noise"):
        fedsim.connect([*WORDS, "privacy=gaussian", "privacy.epsilon=1"]).describe()
