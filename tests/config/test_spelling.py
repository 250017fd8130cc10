"""A word that names something keeps its spelling, and one that gives a number is that number."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.config import overrides, written_words
from fedsim.config.checking import load_config
from fedsim.engine import experiment
from fedsim.site.allowed import config_at
from fedsim.site.settings import Site
from tests.support.own_files import write
from tests.support.sites import founded

NAMES = ["250.10", "1e5", "1_0", "007", "+1", "1.", ".5", "-0", "0x1F", "inf", "NaN"]
NAMES += ["true", "True", "FALSE", "no", "Off", "null", "NULL", "12", "0.5"]
TABLE = ["data=csv", "data.path=t.csv", "data.client=site"]
CODES = ["250.1", "250.10", "100000.0", "1e5"]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"site": np.arange(100) % 2, "x": rng.normal(size=100)})
    rows["icd"] = rng.permutation(np.repeat(CODES, [10, 20, 30, 40]))
    rows.to_csv("t.csv", index=False)
    return rows


def assert_spelled(data, name):
    assert (data.exclude, data.positive) == ([name], ["a", name])
    assert (data.na_values, data.public) == ({name: [name]}, {name: [name, "b"]})


def as_yaml(name):
    keys = f"exclude: [{name}]\npositive:\n- a\n- {name}\nna_values: {{{name}: [{name}]}}\n"
    return keys + f"public:\n  {name}: [{name}, b]\n"


@pytest.mark.parametrize("name", NAMES)
def test_names_in_words(name):
    words = [*TABLE, "data.target=y", f"data.exclude=[{name}]", f"data.positive=[a, {name} ]"]
    words += [f"data.na_values={{{name}:{name}}}", f"data.public={{{name}:[{name},b]}}"]
    assert_spelled(load_config(words).data, name)
    assert load_config([*TABLE, f"data.target={name}"]).data.target == name
    if name.lower() != "null":
        config = load_config([*words, f"data.sheet={name}", f"out={name}", f"data.path={name}"])
        assert (config.data.sheet, config.out, config.data.path.name) == (name, name, name)


@pytest.mark.parametrize("name", [*NAMES, "12:30"])
@pytest.mark.slow
def test_names_in_ones_own_file(name):
    write("data/mine.yaml", "defaults: [csv, _self_]\npath: t.csv\ntarget: y\n" + as_yaml(name))
    assert_spelled(load_config(["data=mine"]).data, name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_names_in_a_sites_file_and_in_the_run_that_it_is_sent(name):
    bundle = founded(Path("cluster"), "localhost:9092", ["north"], 9093).bundle("north")
    file = bundle / "site.yaml"
    keys = f"path: {Path('t.csv').absolute()}\n{as_yaml(name)}".replace("\n", "\n  ")
    file.write_text(file.read_text().replace("  exclude: null", "#").replace("path: null", keys))
    words = ["data=csv", "data.target=y", f"data.positive=[a,{name}]"]
    sent = json.loads(json.dumps(overrides.compose(words)))
    assert_spelled(config_at(Site.open(bundle), sent).data, name)


def test_values_stay_values():
    text = "tensorboard: no\nstrategy: {lr: 1e-2}\ndata.public: {x: {low: -1e3, high: 2.50}}"
    write("experiment/mine.yaml", text + "\nout: runs/${data.sheet}\ninit: NULL")
    words = [*TABLE, "data.target=y", "strategy=fedavg", "experiment=mine", "rounds=1_000"]
    tree = load_config([*words, "data.test_fraction=.50", "data.sheet=2024.10"]).tree
    assert (tree["tensorboard"], tree["rounds"], tree["strategy"]["lr"]) == (False, 1000, 0.01)
    assert (tree["out"], tree["init"], tree["data"]["test_fraction"]) == ("runs/2024.10", None, 0.5)
    assert tree["data"]["public"] == {"x": {"low": -1000, "high": 2.5}}


def test_ones_own_class_and_option_are_read_by_their_types(tmp_path):
    (tmp_path / "labelled.py").write_text(
        "import dataclasses\nfrom fedsim.strategies.sgd.fedavg import FedAvg\n"
        "@dataclasses.dataclass(kw_only=True)\nclass Mine(FedAvg):\n    tag: str\n    size: float"
    )
    write("strategy/1.10.yaml", "defaults: [fedavg, _self_]\n_target_: labelled.Mine")
    strategy = load_config(["strategy=1.10", "strategy.tag=1e3", "strategy.size=1e3"]).strategy
    assert (strategy.tag, strategy.size) == ("1e3", 1000)


FIT = [*TABLE, "strategy=glm", "data.formula=icd ~ x", "data.as_written=[icd]"]


def share_of_class_1(run):
    """A logistic fit's mean prediction is the share observed."""
    return run.predict("t.csv")["probability_1"].mean()


def test_the_named_class_is_modelled_also_after_a_resume():
    fedsim.run([*FIT, "data.positive=[250.10,1e5]", "out=2024.10", "rounds=1"])
    run = experiment.resume("2024.10", ["rounds=2_0"])
    assert share_of_class_1(run) == pytest.approx(0.6, abs=1e-5)
    values = overrides.parse_values(["data.path=1.50"], ["data.path"], ["resume"], run.config)
    assert values == {"data.path": "1.50"}


@pytest.mark.slow
def test_a_sweep_tells_spellings_apart(capsys):
    words = ["data.positive=250.1,250.10,[1e5]", "data.validation_fraction=0.00", "out=1.10"]
    folders = "hydra.sweep.subdir=${hydra.job.num}_${data.validation_fraction}"
    assert main(["run", "-m", *FIT, *words, "data.na_values={x:[1e9]}", folders]) == 0
    assert "data.positive=250.10 " in " ".join(capsys.readouterr().err.split())
    shares = [share_of_class_1(fedsim.load(f"1.10/{job}_0.0")) for job in range(3)]
    assert shares == pytest.approx([0.1, 0.2, 0.4], abs=1e-5)


def test_the_choices_of_a_word_are_as_typed():
    assert overrides.choices("a=1.10, [1e5,b],'c,d',true") == ["1.10", "[1e5,b]", "'c,d'", "true"]
    assert overrides.choices("a=range(2)") == ["0", "1"]


@pytest.mark.parametrize(
    "path", [r"C:\Users\a.csv", r"\\server\share\new.csv", "C:\\data\\", r"C:\my files\a.csv"]
)
def test_a_path_keeps_its_backslashes(path):
    typed = f'"{path}"' if " " in path else path
    words = written_words.split(f"data=csv data.path={typed} 'data.formula=y ~ x'")
    assert overrides.compose(words)["data"]["path"] == path
    assert overrides.compose([f"out={overrides.quoted(path)}"])["out"] == path


def test_a_string_of_words_may_escape_a_space_and_must_close_its_quotes():
    assert fedsim.run(r"strategy=pooled out=a\b\ c").folder.name == r"a\b c"
    with pytest.raises(fedsim.InputError, match="quote isn't closed"):
        fedsim.run("out=it's")
