"""Opening a run's folder runs no code of its choosing, and changes nothing outside it."""

import importlib
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import fedsim
from fedsim.base.settings import build
from fedsim.cli import main
from fedsim.config import overrides, trust
from fedsim.config.options import option_files
from fedsim.engine import resuming
from fedsim.engine.folder import RunFolder

# It leaves a mark when it is imported, and is otherwise a plain partition.
MARKING = """
import pathlib
from shutil import rmtree
from fedsim.data.partition import Natural

pathlib.Path({mark!r}).touch()

class Mine(Natural):
    pass
"""
WORDS = "data=csv data.client=site data.target=y strategy=fedavg rounds=2"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    x = np.random.default_rng(0).normal(size=40)
    rows = pd.DataFrame({"site": list("ab") * 20, "x": x, "y": 2 * x})
    rows.to_csv(folder / "rows.csv", index=False)
    fedsim.run(f"{WORDS} data.path={folder / 'rows.csv'} out={folder / 'run'}")
    return folder


class Received:
    def __init__(self, root, made):
        self.root, self.home, self.mark = root, root / "home", root / "mark"
        self.run = Path(shutil.copytree(made / "run", self.home / "run"))
        self.rows = str(made / "rows.csv")
        self.predict = ["predict", str(self.run), self.rows]
        self.resume = ["resume", str(self.run), "rounds=3"]

    def module(self, file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(MARKING.format(mark=str(self.mark)))
        importlib.invalidate_caches()

    def edit(self, **blocks):
        tree = yaml.safe_load((self.run / "config.yaml").read_text())
        for key, value in blocks.items():
            tree[key] = tree[key] | value if isinstance(value, dict) else str(value)
        (self.run / "config.yaml").write_text(yaml.safe_dump(tree))


@pytest.fixture
def got(tmp_path, made, monkeypatch):
    received = Received(tmp_path, made)
    monkeypatch.chdir(received.home)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield received
    for name in list(sys.modules):
        if name.partition(".")[0] in ("marking", "run", "kit"):
            del sys.modules[name]


@pytest.mark.parametrize("command", ["predict", "resume"])
@pytest.mark.parametrize(
    "place", ["workdir", "elsewhere", "current", "below", "link in", "link out", "installed"]
)
@pytest.mark.slow
def test_a_module_of_the_folders_choosing_needs_trust(got, command, place, monkeypatch, capsys):
    if (command, place) == ("resume", "link out"):
        command = "predict"  # a resume refuses every link
    outside = place in ("elsewhere", "link out", "installed")
    file = (got.root / "other" if outside else got.run) / "marking.py"
    got.module(file)
    module = "run.marking" if place == "below" else "marking"
    got.edit(workdir=file.parent, partition={"_target_": f"{module}.Mine"})
    if place in ("current", "link out"):
        monkeypatch.chdir(got.run)
    if place.startswith("link"):
        Path("marking.py").symlink_to(file)
    if place == "installed":
        sys.path.append(str(file.parent))
    before = sys.path[:], sys.meta_path[:]

    assert main(getattr(got, command)) == 2
    assert not got.mark.exists()
    again = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert again == ["fedsim", *getattr(got, command), "--trust", module]
    assert main(again[1:]) == 0
    assert got.mark.exists()
    assert (sys.path, sys.meta_path) == before


@pytest.mark.parametrize("module", ["marking", "kit.marking"])
def test_the_current_folders_module_needs_none(got, module):
    got.module(got.home / f"{module.replace('.', '/')}.py")
    (got.run / "marking.py").write_text("raise SystemExit('the stored one')")
    got.edit(workdir=got.run, partition={"_target_": f"{module}.Mine"})
    assert main(got.predict) == main(got.resume) == 0


def test_a_package_may_hand_on_its_own_class(got):
    got.module(got.home / "kit" / "marking.py")
    (got.home / "kit" / "__init__.py").write_text("from .marking import Mine")
    got.edit(partition={"_target_": "kit.Mine"})
    assert main(got.predict) == 0


@pytest.mark.parametrize(
    "target", ["shutil.rmtree", "marking.rmtree", "fedsim.engine.folder.new_path", "__main__.main"]
)
@pytest.mark.parametrize("group", ["data", "partition", "model", "runtime", "participation"])
def test_no_other_function_is_called(got, group, target):
    got.module(got.home / "marking.py")
    (got.run / "__main__.py").write_text("def main(path): pass")
    (kept := got.root / "kept").mkdir()
    tree = yaml.safe_load((got.run / "config.yaml").read_text())
    tree[group] = {"_target_": target, "path": str(kept)}
    (got.run / "config.yaml").write_text(yaml.safe_dump(tree))
    with pytest.raises(fedsim.InputError), trust.vetted(got.run, tree, ()):
        pass
    assert main(got.resume) == 2
    assert kept.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"data": {"transform": "marking.Mine"}},
        {"data": {"factory": "marking.Mine"}},
        {"strategy": {"stock": "marking.Mine"}},
        {"strategy": {"client": {"_target_": "marking.Mine"}}},
        {"partition": {"partitioner": "marking.Mine"}},
        {"model": {"layers": [{"_target_": "marking.Mine"}]}},
        {"model": {"_target_": "fedsim.strategies.sgd.stock.Stock"}},
        {"model": {"_target_": "fedsim.models.text.find"}},
        {"strategy": {"_target_": "fedsim.__main__.main"}},
    ],
)
def test_every_key_that_names_code_is_vetted_in_an_extension_too(got, change, capsys):
    got.module(got.run / "marking.py")
    stored = {"format": 1, "workdir": str(got.run), **change}
    (got.run / "extension.yaml").write_text(yaml.safe_dump(stored))
    assert main([*got.resume, f"data.path={got.rows}"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not got.mark.exists()


def test_yaml_tags_and_interpolations_are_never_evaluated(got):
    got.module(got.home / "marking.py")
    got.edit(partition={"_target_": "${oc.decode:marking.Mine}"})
    assert main(got.predict) == main(got.resume) == 2
    with (got.run / "config.yaml").open("a") as file:
        file.write(f"x: !!python/object/apply:os.mkdir [{got.mark}]\n")
    assert main(got.predict) == main(got.resume) == 2
    assert not got.mark.exists()


@pytest.mark.parametrize("place", ["workdir", "current", "above"])
def test_a_stored_file_never_stands_in_for_an_optional_package(got, place, monkeypatch):
    name = "run" if place == "above" else "marking"
    got.module(got.run / ("__init__.py" if place == "above" else "marking.py"))
    got.edit(workdir=got.run)
    if place != "workdir":
        monkeypatch.chdir(got.run if place == "current" else got.home)
        sys.path.insert(0, "")  # as in a notebook
    with resuming.opened(RunFolder.open(got.run), [], []), pytest.raises(ImportError):
        importlib.import_module(name)
    before = sys.path[:]
    assert main(got.predict) == main(got.resume) == 0
    assert sys.path == before
    assert not got.mark.exists()


@pytest.mark.slow
def test_reading_results_needs_no_trust_and_imports_nothing(got, made):
    got.module(got.run / "marking.py")
    got.edit(workdir=got.run, partition={"_target_": "marking.Mine"})
    assert main(["report", str(got.run)]) == 0
    fedsim.run(f"{WORDS} data.path={got.rows} init={got.run}")
    for run in (fedsim.load(got.run), fedsim.Run(got.run)):
        assert len(run.history) == 2
        with pytest.raises(fedsim.InputError, match=r"fedsim.load\(.*trust=\['marking'\]\)"):
            run.predict(got.rows)
    assert not got.mark.exists()
    predicted = fedsim.load(got.run, trust=["marking"]).predict(got.rows)
    assert predicted.equals(fedsim.load(made / "run").predict(got.rows))


def test_a_run_that_was_just_made_needs_no_trust(got, monkeypatch):
    (got.home / "kit.py").write_text("from fedsim.data.partition import Natural")
    run = fedsim.run(f"{WORDS} data.path={got.rows} partition._target_=kit.Natural")
    monkeypatch.chdir(got.root)
    assert len(run.predict(got.rows)) == 40
    with pytest.raises(fedsim.InputError, match="trust"):
        fedsim.load(run.folder).predict(got.rows)


def test_every_built_in_option_opens_anywhere(got):
    for group, options in option_files(own=False).items():
        for file in options.values():
            block = yaml.safe_load(file.read_text()) or {}
            is_global = "@package _global_" in file.read_text()
            with trust.vetted(got.run, block if is_global else {group: block}, ()):
                pass


@pytest.mark.slow
def test_torchs_own_models_need_trust_only_to_download(got):
    def opens(**model):
        try:
            with trust.vetted(got.run, {"model": model}, ()):
                return True
        except trust.Untrusted:
            return False

    assert opens(_target_="torch.nn.Linear")
    assert opens(_target_="torchvision.models.resnet18", num_classes=10, weights=None)
    assert not opens(_target_="torchvision.models.resnet18", weights="DEFAULT")
    assert not opens(_target_="torchvision.models.resnet18", pretrained=True)
    assert not opens(_target_="torchvision.models.get_model", name="fcn_resnet50")
    assert not opens(_target_="torchvision.models.segmentation.fcn_resnet50")
    assert not opens(_target_="torch.load")


@pytest.mark.parametrize("words", [[], ["data.download=true"]])
def test_only_the_command_allows_a_download(got, words):
    got.edit(data=overrides.compose(["data=mnist", "data.download=true"])["data"])
    with resuming.opened(RunFolder.open(got.run), words, []) as tree:
        keys = overrides.compose(["data=mnist"])["data"]
        assert build("data", {key: tree["data"][key] for key in keys}).download == bool(words)
        assert tree["data"]["download"]  # a private run's plan is bound to it


def test_a_further_fit_is_vetted_as_a_resume_is(got, monkeypatch):
    monkeypatch.setattr("fedsim.engine.study.check", lambda tree: tree)
    monkeypatch.setattr("fedsim.engine.study.start", lambda tree: tree)
    ray = {"_target_": "fedsim.runtimes.actors.RayRuntime"}
    got.edit(workdir=got.run, strategy={"against": None}, runtime=ray)
    run = fedsim.load(got.run)
    assert run.refit(run.config)["workdir"] == str(got.home)
    got.edit(runtime={"address": "elsewhere"})
    with pytest.raises(fedsim.InputError, match="would send its rows to a Ray cluster"):
        fedsim.load(got.run).against("y ~ 1")
    got.module(got.run / "marking.py")
    got.edit(partition={"_target_": "marking.Mine"})
    with pytest.raises(fedsim.InputError, match=r"fedsim.load\(.*trust=\['marking'\]"):
        fedsim.load(got.run).against("y ~ 1")
    assert not got.mark.exists()


def test_a_resume_reaches_no_cluster_of_the_folders_choosing(got):
    def opened(*words):
        with resuming.opened(RunFolder.open(got.run), words, []) as tree:
            return tree

    ray = {"_target_": "fedsim.runtimes.actors.RayRuntime", "address": "127.0.0.1:1"}
    got.edit(workdir=got.run, runtime=ray)
    with pytest.raises(fedsim.InputError, match=r"fedsim resume .* runtime.address=127.0.0.1:1"):
        opened()
    assert opened("runtime.address=127.0.0.1:1")["workdir"] == str(got.home)
    got.module(got.run / "__init__.py")
    with pytest.raises(fedsim.InputError, match="Ray's nodes could import"):
        opened("runtime.address=127.0.0.1:1")
    flower = "fedsim.runtimes.deployment.FlowerRuntime"
    got.edit(runtime={"_target_": flower, "address": None, "cluster": str(got.run / "study")})
    with pytest.raises(fedsim.InputError, match="lies in the run's folder"):
        opened()


@pytest.mark.parametrize(
    ("command", "name", "to"),
    [
        ("resume", ".newest", "."),
        ("resume", "checkpoint/lock", "mine.txt"),
        ("resume", ".extension.yaml.part", "mine.txt"),
        ("report", ".report.html.part", "mine.txt"),
        ("report", "report_figures", "."),
    ],
)
def test_nothing_is_written_through_a_link(got, command, name, to, capsys):
    (mine := got.root / "mine").mkdir()
    (mine / "mine.txt").write_text("mine")
    (got.run / name).unlink(missing_ok=True)
    (got.run / name).symlink_to(mine / to)
    assert main(got.resume if command == "resume" else ["report", str(got.run)]) == 2
    assert "is a link" in capsys.readouterr().err
    assert [file.read_text() for file in mine.iterdir()] == ["mine"]
