"""Each key of a user's config file takes effect, or is refused with the fix."""

import pytest

import fedsim
from fedsim.cli import main
from fedsim.comparisons.design import design
from fedsim.config.checking import load_config
from tests.support.own_files import write

SMALL = ["data=mixture", "data.clients=4", "data.rows=10", "rounds=2"]
HEADER = "# @package _global_\n"
MINE = "experiment/mine.yaml"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("keys", ["privacy:\n  epsilon: 0.5", "privacy.epsilon: 5e-1"])
@pytest.mark.parametrize("top", ["", f"\ufeff{HEADER}", f"# Mine\n{HEADER}", f"---\n{HEADER}"])
def test_an_experiment_counts_however_it_begins(top, keys):
    write(MINE, top + keys)
    assert load_config(["privacy=bisr", "experiment=mine"]).privacy.epsilon == 0.5


def test_a_sweep_reads_files_alike_and_takes_hydras_keys():
    write(MINE, "privacy.epsilon: 0.5\nout: elsewhere\nhydra.sweep.subdir: job${hydra.job.num}")
    words = ["run", "-m", *SMALL, "privacy=gaussian", "experiment=mine"]
    assert main(words) == 2
    assert main([*words, "out=sweep"]) == 0
    assert fedsim.load("sweep/job0").summary["privacy"]["epsilon"] == 0.5


def test_a_comparison_takes_the_files_method_seed_and_folder():
    write(MINE, "defaults: [{override /strategy: fedavg}]\nseed: 7\nout: my folder")
    found = design(["experiment=mine"])
    assert (list(found.methods), found.seeds, found.out) == (["fedavg"], ["7"], "my folder")
    assert design(["experiment=mine", "seed=1,2"]).seeds == ["1", "2"]


def test_an_audit_takes_the_epsilon_of_ones_own_option(capsys):
    text = "defaults: [_common, _self_]\nmechanism: gaussian\nepsilon: 0.5"
    write("privacy/mine.yaml", text)
    assert main(["audit", "privacy=mine", "strategy=fedavg", "rounds=4", "--trials", "20"]) == 0
    assert "ε=0.5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text", "word", "fix"),
    [
        ("config.yaml", "seed: 1", "seed=0", "experiment=NAME"),
        ("privacy/bisr.yaml", "epsilon: 0.5", "privacy=bisr", "under a new name"),
        ("privacy/bisr.yml", "epsilon: 0.5", "privacy=bisr", "under a new name"),
        ("experiment/mine.yml", "seed: 1", "experiment=mine", "Rename"),
        (MINE, "seed: 1".encode("utf-16"), "experiment=mine", "Save it as UTF-8"),
        (MINE, "seed=1", "experiment=mine", "key: value"),
        (MINE, "privacy: bisr", "experiment=mine", "override /privacy: bisr"),
        (MINE, "data.split: rows\ndata: {split: clients}", "experiment=mine", "only once"),
        (MINE, "# @package experiment\nseed: 1", "experiment=mine", "top level"),
        (MINE, "strategy.client.lr: 1", "experiment=mine", "as strategy.lr"),
        (MINE, "hydra: {run: {dir: here}}", "experiment=mine", "Leave it out"),
        ("model/mine.yaml", f"{HEADER}privacy.epsilon: 1", "model=mine", "Move those keys"),
    ],
)
@pytest.mark.parametrize("command", ["run", "run -m"])
@pytest.mark.slow
def test_what_would_be_ignored_is_refused(capsys, command, name, text, word, fix):
    write(name, text)
    assert main([*command.split(), *SMALL, word]) == 2
    assert fix in capsys.readouterr().err


@pytest.mark.parametrize("word", ["hydra/launcher=joblib", "hydra.job.chdir=true"])
@pytest.mark.parametrize("command", ["run", "compare", "audit"])
def test_hydras_words_are_refused_outside_a_sweep(capsys, command, word):
    assert main([command, *SMALL, "strategy=pooled", word]) == 2
    assert "fedsim run -m" in capsys.readouterr().err
