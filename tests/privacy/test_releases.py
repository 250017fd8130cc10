"""A release holds only what its ε covers, and a rehearsal can't pass for one."""

import json
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import fedsim
from fedsim.cli import main
from fedsim.config.checking import load_config
from fedsim.engine.folder import RunFolder
from fedsim.privacy import mechanism
from fedsim.privacy.mechanism import Releases

PUBLIC = "age: {low: 18, high: 100}\nward: [a, b]\nhiv: [0, 1]\nsbp: {low: 80, high: 220}\n"
BY_PATIENT = "data.client=patient data.exclude=[hospital]"
BY_ROW = "data.client=hospital data.exclude=[patient]"
GAUSSIAN = "privacy=gaussian rounds=4"
METHODS = {
    **{
        name: f"{BY_PATIENT} data.target=hiv {GAUSSIAN} strategy={name}"
        for name in ("fedavg", "fedavgm", "fedadam", "fedprox", "clip_sgd", "clip21_sgd")
    },
    "clip21_sgd2m": f"{BY_PATIENT} data.target=hiv {GAUSSIAN} strategy=clip21_sgd2m",
    "local trust": f"{BY_PATIENT} data.target=hiv {GAUSSIAN} privacy.trust=local",
    "distributed": f"{BY_PATIENT} data.target=hiv {GAUSSIAN} privacy.trust=distributed",
    "adaptive": f"{BY_PATIENT} data.target=sbp {GAUSSIAN} strategy.clip=adaptive",
    "bisr": f"{BY_PATIENT} data.target=sbp privacy=bisr rounds=4 model=mlp",
    "no scores": f"{BY_PATIENT} data.target=hiv {GAUSSIAN} privacy.score_share=0",
    "fedem": f"{BY_PATIENT} data.target=sbp {GAUSSIAN} strategy=fedem strategy.components=2",
    "dp_sgd": f"{BY_ROW} data.target=hiv {GAUSSIAN} strategy=dp_sgd",
    "by row": f"{BY_ROW} data.target=hiv {GAUSSIAN} strategy=clip21_sgd2m privacy.unit=example",
    "glm": f"{BY_ROW} data.target=hiv privacy=gaussian strategy=glm",
}


def patients():
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(120), 5)
    return pd.DataFrame(
        {
            "patient": [f"Patient-{each}" for each in who],
            "hospital": np.array(["north", "south"])[who % 2],
            "age": rng.integers(20, 90, 120)[who],
            "ward": rng.choice(["a", "b"], 600),
            "hiv": rng.binomial(1, 0.3, 120)[who],
            "sbp": rng.normal(130, 15, 600).round(),
        }
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients().to_csv("patients.csv", index=False)
    Path("known.yaml").write_text(PUBLIC)


def command(words, public="data.public=known.yaml"):
    return f"data=csv data.path=patients.csv privacy.epsilon=20 out=run {public} {words}".split()


def published(capsys):
    """All that a run has written and printed, but for its timings."""
    found = {str(p): p.read_bytes() for p in Path("run").rglob("*") if p.is_file()}
    summary = json.loads(found.pop("run/summary.json"))
    del summary["timing"]
    return found | {
        "summary": summary,
        "output": re.sub(r"in [\d.]+ s", "", str(capsys.readouterr())),
    }


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_only_the_noisy_sums_tell_two_neighbouring_tables_apart(method, monkeypatch, capsys):
    sums, exact = {}, []

    def held_equal(self, number, clients, make):
        exact.append(make())
        return sums.setdefault((self._folder, number), exact[-1])

    monkeypatch.setattr(Releases, "once", held_equal)
    monkeypatch.setattr(mechanism.secrets, "token_bytes", lambda count: bytes(range(1, count + 1)))
    fedsim.run(command(METHODS[method]))
    first, count = published(capsys), len(exact)

    other = patients().astype({"age": float})
    unit = other.index[:5] if BY_PATIENT in METHODS[method] else other.index[:1]
    other.loc[unit, ["age", "ward", "sbp"]] = np.nan, "isolation", 999
    other.loc[unit, "hiv"] = 1 - other["hiv"][0]
    other.to_csv("patients.csv", index=False)
    shutil.rmtree("run")
    fedsim.run(command(METHODS[method]))
    assert not all(map(np.array_equal, exact[:count], exact[count:]))
    assert published(capsys) == first


@pytest.mark.parametrize("method", ["fedavg", "local trust", "fedem"])
def test_a_release_of_clients_names_none_and_keeps_no_key(method, capsys):
    run = fedsim.run(command(METHODS[method]))
    assert (run.summary["privacy"]["kind"], run.summary["privacy"]["noise_source"]) == (
        "release",
        "entropy",
    )
    assert [path.name for path in (run.folder / "checkpoint").iterdir()] in ([], ["lock"])
    assert main(["report", "run"]) == 0
    assert "Patient-" not in str(published(capsys))
    assert run.clients.empty and len(run.predict("patients.csv")) == 600
    assert not re.search("scores|scales|checkpoint", str(run.summary["privacy"]["not_covered"]))


def test_a_release_says_that_the_size_of_its_cohort_is_exact():
    run = fedsim.run(command(f"{METHODS['glm']} data.where=age>=40"))
    assert run.clients["train_rows"].sum() == (patients()["age"] >= 40).sum()
    assert "data.where" in str(run.summary["privacy"]["not_covered"])


def test_a_release_does_not_name_the_clients_that_meet_a_condition(capsys):
    words = f"{BY_PATIENT} data.target=sbp privacy=gaussian strategy=glm data.where=hiv==1"
    run = fedsim.run(command(words))
    assert main(["report", "run"]) == 0
    assert "Patient-" not in str(published(capsys))
    assert all(
        item in unescape(run._repr_html_()) for item in run.summary["privacy"]["not_covered"]
    )


def test_each_release_of_a_study_has_noise_of_its_own():
    words = [word for word in command(METHODS["glm"]) if word != "out=run"]
    with fedsim.connect(words) as study:
        first, second = study.fit(), study.fit()
    assert first.summary["privacy"]["kind"] == "release"
    assert not np.isclose(first.coefficients["estimate"], second.coefficients["estimate"]).any()


def test_no_target_decides_whose_the_test_rows_are():
    def sizes(table):
        table[:400].to_csv("patients.csv", index=False)
        table[400:].to_csv("test.csv", index=False)
        shutil.rmtree("run", ignore_errors=True)
        words = "data.exclude=[patient,hospital] data.test_path=test.csv partition=iid"
        words += " partition.clients=10 data.target=hiv privacy=gaussian strategy=glm"
        return fedsim.run(command(words)).clients

    other = patients()
    other.loc[0, "hiv"] = 1 - other["hiv"][0]
    assert sizes(patients()).equals(sizes(other))


def test_the_first_row_does_not_decide_the_reference_level():
    arrow = pytest.importorskip("pyarrow")

    def terms(first):
        codes = [first, *np.arange(599) % 2]
        wards = arrow.DictionaryArray.from_arrays(arrow.array(codes), ["b", "a"])
        table = patients().assign(ward=pd.arrays.ArrowExtensionArray(wards))
        words = f"{METHODS['glm']} data.public=known.yaml"
        return fedsim.run(words, data=table).coefficients["term"].tolist()

    Path("known.yaml").write_text(PUBLIC.replace("[a, b]", "[b, a]"))
    assert terms(0) == terms(1) == ["intercept", "age", "ward=a", "sbp"]


def test_no_overflow_tells_of_an_extreme_value(recwarn):
    table = patients().astype({"age": float})
    table.loc[0, "age"] = 1e200
    table.to_csv("patients.csv", index=False)
    fedsim.run(command(METHODS["glm"]))
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_a_failed_release_says_that_its_folder_holds_the_key(capsys):
    with pytest.raises(ZeroDivisionError):
        fedsim.run(command(METHODS["glm"]), on_round=lambda line: 1 / 0)
    assert "it holds the key" in " ".join(capsys.readouterr().err.split())


def test_the_noise_of_a_release_does_not_follow_the_seed():
    first = fedsim.run(command(METHODS["fedavg"])).coefficients
    shutil.rmtree("run")
    assert not np.isclose(
        first["estimate"], fedsim.run(command(METHODS["fedavg"])).coefficients["estimate"]
    ).any()


def test_a_release_without_public_values_writes_a_form_with_none_of_the_rows():
    patients().replace({"ward": {"a": "isolation"}}).to_csv("patients.csv", index=False)
    for _ in range(2):
        with pytest.raises(fedsim.InputError, match=r"add data\.public=public\.yaml") as refusal:
            fedsim.run(command(METHODS["fedavg"], ""))
    blank = {"low": None, "high": None}
    form = Path("public.yaml").read_text()
    assert yaml.safe_load(form) == {"age": blank, "ward": [], "sbp": blank, "hiv": []}
    assert "isolation" not in form + str(refusal.value) and not Path("run").exists()
    with pytest.raises(fedsim.InputError, match="not filled in for age, ward, sbp, hiv"):
        fedsim.run(command(METHODS["fedavg"], "data.public=public.yaml"))

    Path("public.yaml").write_text(begun := "age: {low: 0, high: 1e2}\nward: [no, 007]\n")
    with pytest.raises(fedsim.InputError, match=r"of sbp, hiv from the rows.*public_2\.yaml"):
        fedsim.run(command(METHODS["fedavg"], "data.public=public.yaml"))
    assert Path("public.yaml").read_text() == begun
    assert yaml.safe_load(Path("public_2.yaml").read_text())["ward"] == ["no", "007"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{METHODS['fedavg']} evaluate_every=1", "scored once"),
        (f"{METHODS['fedavg']} partition=dirichlet", "deals the rows by their values"),
        (f"{METHODS['fedavg']} partition=iid partition.clients=9", "made-up ones"),
        (f"{METHODS['dp_sgd']} data.split=last:age", "decides which others train"),
    ],
)
def test_a_release_refuses_what_it_could_not_cover(words, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run(command(words))


def test_a_stopped_release_keeps_its_key_only_until_it_has_finished(monkeypatch):
    def stop(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedsim.run(command(METHODS["clip21_sgd2m"]), on_round=stop)
    assert Path("run/checkpoint/server/key").exists()
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(RunFolder, "_discard_secrets", lambda self: stop({"round": 2}))
        fedsim.engine.experiment.resume("run")
    assert not Path("run/summary.json").exists()
    assert main(["resume", "run"]) == 0
    assert fedsim.load("run").summary["rounds"] == 4
    assert not list(Path("run/checkpoint").glob("[!l]*"))
    assert main(["resume", "run", "rounds=3"]) == 2


@pytest.mark.parametrize(
    ("words", "is_measuring", "source"),
    [
        ("data=csv data.path=patients.csv data.target=hiv", False, "entropy"),
        ("data=npz data.path=images.npz", False, "entropy"),
        ("data=csv data.path=patients.csv data.target=hiv", True, "seed"),
        ("data=gapminder", False, "seed"),
        ("data=mixture", False, "seed"),
        ("data=mnist", False, "seed"),
        ("data=mixture runtime=flower", True, "entropy"),
    ],
)
def test_noise_is_secret_for_a_users_own_data(words, is_measuring, source):
    config = load_config([*words.split(), "privacy=gaussian"], is_measuring)
    assert config.tree["privacy"]["noise_source"] == source


def test_a_rehearsal_has_exact_scores_and_claims_nothing(capsys):
    run = fedsim.run(command(f"{METHODS['fedavg']} privacy.noise_source=seed data.test_fraction=0"))
    right = run.predict("patients.csv")["prediction"].astype(int) == patients()["hiv"]
    metrics = run.summary["metrics"]
    assert metrics["train_accuracy"] == pytest.approx(right.mean())
    assert (
        0
        < abs(metrics["noisy_train_accuracy"] - right.mean())
        < 5 * metrics["train_accuracy_noise"]
    )
    assert run.summary["privacy"]["kind"] == "rehearsal"
    assert main(["report", "run", "--out", "page.html"]) == 0
    for text in (str(capsys.readouterr()), json.dumps(run.summary), Path("page.html").read_text()):
        assert "No guarantee. This run is a rehearsal" in text
        assert "This holds against" not in text and "Not covered" not in text
