import io
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.config.checking import load_config
from fedsim.config.options import OPTIONAL_GROUPS, option_files
from tests.support.helpers import fedsim_command, save, unequal_table

REQUIRED = {
    **dict.fromkeys(["data=csv", "data=text"], "data.path=x data.target=y"),
    **dict.fromkeys(["data=npz", "data=leaf", "data=libsvm", "data=image_folder"], "data.path=x"),
    "data=torch": "data.factory=module.function",
    "strategy=auto": "data.formula=lifeExp~year",
    "partition=flower": "partition.partitioner=IidPartitioner",
}
OPTIONS = [(group, name) for group, names in option_files().items() for name in names]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("group", "name"), OPTIONS)
@pytest.mark.slow
def test_every_option_composes_and_is_listed(capsys, group, name):
    option = f"{group}={name}"
    needed = "strategy=fedavg" if group in OPTIONAL_GROUPS else REQUIRED.get(option, "")
    assert load_config([option, *needed.split()]).rounds > 0
    assert main(["list"]) == main(["list", f"{group}={name}"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert any(line[0] == f"{group}={name}" and len(line) > 2 for line in lines if line)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy.componets=3", "Did you mean strategy.components?"),
        ("stratgy=fedavg", "Did you mean strategy?"),
        ("strategy=fedav", "Did you mean fedavg?"),
        (
            "strategy=fedavg strategy.lr=-1",
            "strategy.lr=-1 is not valid: it should be greater than 0",
        ),
        ("strategy=fedavg strategy.lr=nan", "strategy.lr=nan is not valid"),
        ("strategy.components=many", "be a valid integer or be 'auto'"),
        ("rounds=0", "rounds=0 is not valid"),
        ("data.test_fraction=1", "less than 1"),
        ("data=csv", "has no value"),
        ("seed=0,1", "Add -m"),
        ("strategy.lr=0.1", "in strategy=fedem. Leave it out, or use a method that has it: blend,"),
        ("strategy.likelihood._target_=mine.Gamma", "a method that has it: glm."),
        ("data=tables/exam.csv", "no data=tables/exam.csv. For a table of your own, use data=csv"),
        ("data.na_values=[-9]", "Write data.na_values.NAME=[...]"),
        ("table.csv", "not of the form KEY=VALUE"),
        ("runtime.nodes=500", "more than the 142 clients"),
        ("strategy=fedavg participation=uniform participation.per_round=500", "more than the 142"),
    ],
)
def test_bad_config_exits_with_2_and_leaves_nothing(capsys, tmp_path, words, message):
    assert main(["run", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_experiment_is_listed_with_what_it_builds_on(capsys, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    for text, status in (
        ("# Empty", 0),
        ("a: [", 2),
        ("defaults: [/experiment/clip21_mnist_full]", 0),
    ):
        (tmp_path / "conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
        assert main(["list", "experiment=mine"]) == status
    assert {"trust: local", "rounds: 150"} <= set(
        map(str.strip, capsys.readouterr().out.split("\n"))
    )


def test_names_that_hydra_cannot_read_get_a_command_that_works(capsys, tmp_path):
    names = {"site": "subject#", "a": "Jitter(%)", "y": "Größe"}
    unequal_table().rename(columns=names).to_csv("my table.csv", index=False)
    words = ["data=csv", "data.path=my table.csv", "data.client=subject#", "data.target=Größe"]
    assert main(["run", *words, "data.features=[Jitter(%),b]", "strategy=pooled", "out=run"]) == 2
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    assert list(pd.read_csv("run/coefficients.csv")["term"]) == ["intercept", "Jitter(%)", "b"]


@pytest.mark.parametrize("name", ["blood.pressure", "Mark (%)", "Größe"])
def test_any_column_can_be_named_in_a_key(capsys, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    table = unequal_table()[["site", "a", "y"]]
    slope = np.polyfit(table["a"][3:], table["y"][3:], 1)[0]
    table["a"] = ["absent"] * 3 + table["a"].tolist()[3:]
    table.rename(columns={"a": name}).to_csv("t.csv", index=False)
    words = ["data=csv", "data.path=~/t.csv", "data.client=site", "data.target=y", "strategy=glm"]
    assert main(["run", *words]) == 2
    advice = re.search("list it in (.*?); or", capsys.readouterr().err)[1].replace("...", "absent")
    found = fedsim.run([*words, *shlex.split(advice)]).coefficients.set_index("term")
    assert found["estimate"][name] == pytest.approx(slope)
    bounds = [f"data.public.{name}.low=0", f"data.public.{name}.high=9"]
    assert load_config([*words, *bounds]).tree["data"]["public"] == {name: {"low": 0, "high": 9}}


@pytest.mark.slow
def test_a_sweep_gives_a_run_for_each_job():
    assert main(["run", "strategy=local,pooled", "-m", "seed=0,1", "out=sweep"]) == 0
    runs = [fedsim.load(f"sweep/{job}") for job in range(4)]
    jobs = [(run.summary["strategy"], run.config["seed"]) for run in runs]
    assert jobs == [("local", 0), ("local", 1), ("pooled", 0), ("pooled", 1)]
    assert main(["run", "-m", "seed=0,1", "out=sweep"]) == 2
    assert main(["run", "-m", "strategy=pooled", "rounds=0,1", "out=mixed"]) == 2
    assert Path("mixed/1/summary.json").exists()


OWN_CODE = """
from dataclasses import dataclass
import numpy as np
import torch
import fedsim

class Net(torch.nn.Sequential):
    def __init__(self, inputs, outputs, width=2):
        super().__init__(torch.nn.Linear(inputs, width), torch.nn.Linear(width, outputs))

@dataclass
class SignSgd(fedsim.Strategy):
    lr: float
    def update(self, state, reply):
        return {"parameters": state["parameters"] - self.lr * np.sign(reply["votes"])}

class Voter(fedsim.Client):
    def train(self, request, cohort):
        gradients, _ = self.trainer.gradients(request["parameters"], cohort)
        return fedsim.Reply(sums={"votes": np.sign(gradients).sum(axis=0)})
"""


@pytest.mark.slow
def test_a_users_own_module_and_method_from_their_folder(tmp_path):
    Path("mine.py").write_text(OWN_CODE)
    Path("conf/strategy").mkdir(parents=True)
    Path("conf/strategy/sign.yaml").write_text(
        "_target_: mine.SignSgd\nclient: {_target_: mine.Voter}\nlr: 0.01"
    )
    table = unequal_table(classes=2)
    words = ["strategy=sign", "model._target_=mine.Net", "model.width=5", "out=run"]
    done = subprocess.run(
        [Path(sys.executable).with_name("fedsim"), "run", *save(table, tmp_path).split(), *words],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    words = ["predict", tmp_path / "run", tmp_path / "table.csv", "--trust", "mine"]
    printed = fedsim_command(*words, cwd="/").stdout
    accuracy = (pd.read_csv(io.StringIO(printed))["prediction"] == table["y"]).mean()
    assert accuracy == pytest.approx(fedsim.load("run").summary["metrics"]["train_accuracy"])
    assert accuracy > 0.55


FLOWER_APP = shlex.quote(str(Path(__file__).parents[1] / "support/flower_apps/legacy"))
WATCHED = """
import sys
events = []
sys.addaudithook(lambda event, _: events.append(event))
from fedsim.cli import main
try:
    assert main(sys.argv[1:]) == 0
finally:
    reaching = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}
    print(sorted(reaching & set(events)), sorted({"torch", "numpy", "flwr"} & set(sys.modules)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "imported"),
    [
        ("--help", []),
        ("--version", []),
        pytest.param(f"flower {FLOWER_APP} --nodes 4", ["flwr", "numpy"], id="flower"),
        ("run", ["flwr", "numpy"]),
        ("run strategy=local", ["flwr", "numpy"]),
        ("run strategy=flower model=mlp rounds=1", ["flwr", "numpy", "torch"]),
    ],
)
def test_no_connections_and_no_needless_imports(words, imported):
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR", "RAY"))}
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *shlex.split(words)],
        capture_output=True,
        text=True,
        env=plain,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"[] {imported}"


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith(f"fedsim {project['version']} (Flower 1.")


def stream(monkeypatch, name, encoding, terminal=False):
    raw = io.BytesIO()
    text = io.TextIOWrapper(raw, encoding, write_through=True)
    text.isatty = lambda: terminal
    monkeypatch.setattr(sys, name, text)
    return raw


def test_a_terminal_without_greek_gets_it_spelled_out(monkeypatch):
    out, _ = (stream(monkeypatch, name, "cp1252") for name in ("stdout", "stderr"))
    fedsim.run("data=mixture data.clients=4 data.rows=10 rounds=2 privacy=gaussian")
    assert b"epsilon=4" in out.getvalue()
    with pytest.raises(SystemExit, match="0"):
        main(["privacy", "--help"])
    assert b"--momentum beta" in out.getvalue()


def test_predictions_keep_their_text_except_on_a_terminal(tmp_path, monkeypatch):
    table = unequal_table().assign(site=lambda t: t["site"].map("\x1b[2Jε{}".format))
    fedsim.run(f"{save(table, tmp_path)} strategy=pooled out=run")
    for terminal, expected in ((True, "?[2Jepsilon0,"), (False, "\x1b[2Jε0,")):
        out = stream(monkeypatch, "stdout", "cp1252", terminal)
        assert main(["predict", "run", "table.csv"]) == 0
        assert out.getvalue().decode().splitlines()[1].startswith(expected)
