"""Before a fit, each client is compared with the rest."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.config.checking import load_config
from fedsim.data.disagreement import scattered_codes
from fedsim.engine.experiment import resume
from fedsim.runtimes import local
from fedsim.runtimes.local import findings, simulated_data
from tests.support.helpers import coefficients


def study(sites=3, rows=60, seed=0):
    rng, count = np.random.default_rng(seed), sites * rows
    return pd.DataFrame(
        {
            "site": np.repeat([f"s{n}" for n in range(sites)], rows),
            "age": rng.integers(35, 80, count).astype(float),
            "creatinine": rng.lognormal(0, 0.4, count),
            "change": rng.normal(size=count),
            "sex": rng.integers(0, 2, count).astype(float),
            "smoker": rng.choice(["no", "yes"], count),
            "y": rng.normal(37, 0.7, count),
        }
    )


def found_in(*words):
    config = load_config(["data=csv", "strategy=fedavg", "data.test_fraction=0", *words])
    return findings(simulated_data(config)[0], config, resuming=False)


@pytest.fixture
def found(tmp_path):
    def of(table, *words):
        table.to_csv(tmp_path / "t.csv", index=False)
        return found_in(f"data.path={tmp_path}/t.csv", "data.client=site", "data.target=y", *words)

    return of


def changed(table, column, change, sites=("s1",)):
    there = table["site"].isin(sites)
    table.loc[there, column] = change(table.loc[there, column])
    return table


@pytest.mark.parametrize("sites", [3, 20])
@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("age", lambda age: age * 12),
        ("age", lambda age: (age - 57) / 13),
        ("creatinine", lambda value: value * 88.4),
        ("creatinine", lambda value: value / 88.4),
        ("change", lambda value: value * 100),
        ("y", lambda celsius: celsius * 1.8 + 32),
    ],
)
def test_the_site_with_another_unit_is_named_alone(found, sites, column, change):
    (message,) = found(changed(study(sites), column, change))
    named = message.partition(" than at")[0]
    assert named.startswith(f"{column} is on another scale at s1 (") and named.count("mean") == 1


@pytest.mark.parametrize("factor", [0.62, 1 / 0.62])
def test_haemoglobin_in_the_other_unit(found, factor):
    table = study(4).assign(haemoglobin=lambda t: 13.5 + 1.5 * t.pop("change"))
    (message,) = found(changed(table, "haemoglobin", lambda value: value * factor))
    assert message.startswith("haemoglobin is on another scale at s1 (")


def test_two_sites_and_two_camps(found):
    (message,) = found(changed(study(2), "age", lambda age: age * 12))
    assert "s0 (mean 5" in message and "s1 (mean 6" in message
    (message,) = found(changed(study(6), "age", lambda age: age * 12, ["s0", "s1", "s2"]))
    sides = [{n for n in range(6) if f"s{n} (" in side} for side in message.split(" than at")]
    assert sorted(sides, key=min) == [{0, 1, 2}, {3, 4, 5}]


def test_a_survival_time_is_compared(found):
    table = changed(study(), "creatinine", lambda years: years * 365).assign(y=lambda t: t["sex"])
    words = "strategy=cox", "data.formula=Surv(creatinine, y) ~ age"
    assert "survival time is on another scale at s1" in found(table, *words)[0]


def test_other_codings(found):
    table = changed(study(), "smoker", lambda words: words.map({"no": "N", "yes": "Y"}))
    codes, levels = found(changed(table, "sex", lambda sex: sex + 1, ["s2"]))
    assert codes.startswith("sex has two codes at s2 ")
    assert levels.startswith("smoker has levels at s1 (N, Y) that no other site has")


@pytest.mark.parametrize(
    ("column", "codes"),
    [("age", [999]), ("age", [-9]), ("age", [0]), ("age", [998, 999]), ("sex", [9]), ("y", [99.9])],
)
def test_a_scattered_code(found, column, codes):
    table = study()
    table.loc[[3, 70, 75, 80], column] = np.resize(codes, 4)
    (message,) = found(table)
    assert message.startswith(f"{column} has a value far from all its others at s0 ({codes[0]}")
    assert "in 3 rows" in message and "s2" not in message


def test_a_code_among_clients_of_one_row(found):
    table = study(200, 1)
    table.loc[[3, 70], "age"] = 999
    assert "at s3 (999 in 1 row), s70" in found(table)[0]


@pytest.mark.parametrize("sites", [3, 8, 40])
def test_what_differs_by_nature_is_not_reported(found, sites):
    table, rng = study(sites, 40), np.random.default_rng(1)
    number = np.repeat(np.arange(sites), 40)
    table = table.assign(
        age=table["age"] + rng.normal(0, 6, sites).round()[number],
        beds=10.0 ** (number % 4),
        region=np.where(number == 0, "north", "south"),
        serial=np.arange(len(table)),
        visits=rng.poisson(rng.uniform(0.2, 3, sites)[number]),
        rare=(rng.random(len(table)) < np.where(number == 0, 0.4, 0.01)).astype(int),
        cost=rng.lognormal(0, 2, len(table)),
    )
    table.loc[[0, 1], "smoker"] = "former"
    table.loc[5, "age"] = 99
    assert found(table) == []


def files(folder, table):
    folder.mkdir()
    for site, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{site}.csv", index=False)
    return f"data=csv data.path={folder} data.target=y", pd.read_csv(folder / "s1.csv")


@pytest.mark.parametrize("target", ["data.target=y", "data.target=sex data.features=[age]"])
def test_a_copy_is_refused_however_it_was_saved(run, tmp_path, target):
    words, rows = files(tmp_path / "sites", study())
    copy = rows.sample(frac=1, random_state=0).iloc[:, ::-1]
    copy.to_csv(tmp_path / "sites/backup.tsv", sep="\t", index=False, float_format="%.14g")
    with pytest.raises(fedsim.InputError, match=r"backup and s1 hold the same rows.* Remove"):
        run(words.replace("data.target=y", target), "strategy=glm")


def test_a_pooled_file_beside_its_parts_is_refused_and_an_older_one_warned_of(run, tmp_path):
    words = files(tmp_path / "sites", study())[0]
    pooled = study().drop(columns="site")
    pooled.to_csv(tmp_path / "sites/pooled.csv", index=False)
    with pytest.raises(fedsim.InputError, match="pooled and all the others together hold the same"):
        run(words, "strategy=glm")
    pooled[:-3].to_csv(tmp_path / "sites/pooled.csv", index=False)
    assert "rows in common" in found_in(*words.split())[0]


def test_a_later_export_is_warned_of(tmp_path):
    words, rows = files(tmp_path / "sites", study())
    rows[:55].to_csv(tmp_path / "sites/s1_old.csv", index=False)
    assert "s1 and s1_old have 55 rows in common" in found_in(*words.split())[0]


def test_a_run_that_began_with_a_copy_still_resumes(run, tmp_path, monkeypatch):
    words, rows = files(tmp_path / "sites", study())
    rows.to_csv(tmp_path / "sites/s3.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(local, "findings", lambda *_: [])
        short, long = (run(words, f"strategy=fedavg rounds={n}") for n in (1, 2))
    resumed = resume(short.folder, ["rounds=2"])
    pd.testing.assert_frame_equal(coefficients(resumed), coefficients(long))
    assert "s1 and s3 hold the same rows" in " ".join(resumed.summary["warnings"])


def test_sites_that_agree_by_chance_are_no_copies(found):
    rng, dose = np.random.default_rng(0), np.tile(np.arange(30), 40)
    site = np.repeat(np.arange(40), 30)
    threshold = dose > 15 + rng.normal(0, 1, len(dose))
    assert found(pd.DataFrame({"site": site, "dose": dose, "y": threshold.astype(int)})) == []
    coins = rng.integers(0, 2, (2, len(site)))
    assert found(pd.DataFrame({"site": site, "arm": coins[0], "y": coins[1]})) == []


REAL = {
    "gapminder/gapminder.csv": "country lifeExp",
    "exam/exam.csv": "school normexam",
    "chem97/chem97.csv": "school score",
    "sleepstudy/sleepstudy.csv": "Subject Reaction",
    "ilea_school/ilea_school.csv": "school score",
    "parkinsons/parkinsons_updrs.data": "subject# total_UPDRS",
    "heart_disease/heart_disease.csv": "hospital num",
}


@pytest.mark.slow
def test_real_tables_raise_no_false_alarm(real_data):
    tables = {real_data / name: roles.split() for name, roles in REAL.items()}
    for path in [*real_data.glob("reference/*.csv"), *real_data.glob("study/*.csv")]:
        tables[path] = list(pd.read_csv(path, nrows=0).columns[:2])
    alarms = []
    for path, (client, target) in tables.items():
        words = [f"data.path={path}", f"data.client='{client}'", f"data.target={target}"]
        words += ["data.categorical=[livch]"] if path.stem == "contraception" else []
        for fraction in (0, 0.2):
            messages = found_in(*words, f"data.test_fraction={fraction}")
            alarms += [(path.stem, text.partition(" in ")[0]) for text in messages]
        # On a cluster, a site looks for codes in its own rows alone.
        source = load_config(["data=csv", "strategy=fedavg", *words]).data.load()
        for name in source.x.select_dtypes(float):
            for _, own in source.x[name].groupby(source.client.codes):
                if scattered_codes(own.to_numpy(), np.zeros(len(own), int), 1)[1].any():
                    assert name == "chol"
    assert len(tables) >= 21
    assert set(alarms) == {("heart_disease", "chol has a value far from all its others at va (0")}
