"""What earlier releases stored must go on opening, and resume to the same numbers.

Nothing in tests/stored/ is ever written again. Its tables are generated, and no server accepts its
keys. `HERE` stands for the folder in which the files were written.

- `format1/` was written by release 1e875ac and by the code just after it.
- `1e875ac/` and `fa9d68e/` were written by those releases. `stopped/` has runs that Ctrl-C stopped,
  and `expected/` has what the same release reached when it resumed them, with its predictions for
  `tables/new.csv`. `finished/` has some of those runs whole. The folders in `CLUSTERS` are as the
  stopped runs left them, and `targets.txt` lists each `_target_` of that release's `conf/`.
- `format2/` has three sites with a published table, their analyst, and her runs. The commit that
  added it wrote it. North approves by hand, and has approved her study of `died`.
  `slim/` is a run whose model's file leaves out a frozen layer, and layers that all clients share.
"""

import json
import shlex
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.special import expit

import fedsim
from fedsim.base.settings import locate
from fedsim.cli import main
from fedsim.cluster.folder import Cluster
from fedsim.config.checking import load_config
from fedsim.site.budget import Budget, Ledger
from tests.support.loops import with_frozen_body
from tests.support.sites import Members, Wire, configure, ledger

STORED = Path(__file__).parents[1] / "stored"
RELEASES = ["1e875ac", "fa9d68e"]
# A run's cluster, by the start of its name. The small sites held out fewer rows than min_cell.
CLUSTERS = {"sites_budget": "budgeted", "sites_small": "small", "sites": "open", "secure": "masked"}
# Of the finished runs, one of each family, as a page takes long to draw.
REPORTED = "glm_binomial mixed cox fedem_binomial qagg ditto ifca scaffold fedavg_mlp clip_sgd"
REPORTED += (
    " flower private_fedavg_entropy private_glm_bounds_entropy private_fedem_bounds secure_glm"
)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}

# What the changelog says has changed.
MISCODED = ["glm_miscoded", "mixed_miscoded"]  # their models lack a column
MEAN_PREDICTED = ["fedem_binomial"]  # fa9d68e predicted and scored with averaged coefficients
WIDER_ERRORS = "fedem"


def runs(kind, without=()):
    found = [path for release in RELEASES for path in sorted(STORED.glob(f"{release}/{kind}/*"))]
    return [(path.parents[1].name, path.name) for path in found if path.name not in without]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Copies parts of a stored folder to the working folder, as if they had been written there."""
    monkeypatch.chdir(tmp_path)

    def copy(folder, *parts):
        for part in parts:
            shutil.copytree(STORED / folder / part, tmp_path / part, dirs_exist_ok=True)
        for file in (*tmp_path.rglob("*.yaml"), *tmp_path.rglob("plan.json")):
            if "HERE" in (text := file.read_text()):
                text = text.replace("HERE", str(tmp_path))
                file.write_text(with_new_checksum(text) if file.name == "plan.json" else text)

    return copy


@pytest.fixture
def upgrade(monkeypatch):
    """The changelog's steps, for a cluster's folder. It gives the word that a resume then needs."""

    def steps(server):
        sites = sorted(path.name for path in server.glob("sites/*"))
        members = Members(server, server / "sites/ana", sites)
        keys = [(members.bundle(site) / "node.key").read_bytes() for site in sites]
        invitation, cards = ["--invitation", f"{server}/invitation.yaml"], []
        assert (
            main(["cluster", "init", str(server), "--address", Cluster.open(server).address]) == 0
        )
        for name, role in [*((site, []) for site in sites), ("ana", ["--analyst"])]:
            assert main(["cluster", "join", str(members.bundle(name)), *invitation, *role]) == 0
            cards.append(f"{members.bundle(name)}/card.yaml")
        assert main(["cluster", "add", str(server), *cards]) == 0
        for name in [*sites, "ana"]:
            assert (
                main(["cluster", "trust", str(members.bundle(name)), f"{server}/charter.yaml"]) == 0
            )
        assert not {*keys} & {(members.bundle(site) / "node.key").read_bytes() for site in sites}
        Wire(members).plug_in(monkeypatch)
        return f"runtime.cluster={members.folder}"

    return steps


def with_new_checksum(text):
    """A plan's checksum covers the path of its cluster. This is how fa9d68e computed it."""
    stored = json.loads(text)
    if "checksum" in stored:
        covered = {"plan": stored["plan"], "config": stored["config"]}
        stored["checksum"] = zlib.crc32(json.dumps([covered, []]).encode())
    return json.dumps(stored)


@pytest.fixture
def format1(unpack):
    unpack("format1", ".")


def assert_same_columns(found, file, names=None):
    expected = pd.read_csv(file)
    names = [name for name in expected if names is None or name in names]
    pd.testing.assert_frame_equal(found[names], expected[names], check_dtype=False, **CLOSE)


def assert_same_predictions(run, expected):
    if (expected / "predictions.csv").exists():
        run.predict("tables/new.csv").to_csv("found.csv", index=False)
        assert_same_columns(pd.read_csv("found.csv"), expected / "predictions.csv")


def assert_same_fit(run, expected):
    tensors = load_file(run.folder / "model.safetensors")
    for key, tensor in load_file(expected / "model.safetensors").items():
        np.testing.assert_allclose(tensors[key], tensor, err_msg=key, **CLOSE)
    if (expected / "coefficients.csv").exists():
        names = ["client", "component", "term", "estimate"]
        names += [] if expected.name.startswith(WIDER_ERRORS) else ["std_error", "low", "high"]
        found = pd.read_csv(run.folder / "coefficients.csv")
        assert_same_columns(found, expected / "coefficients.csv", names)


def assert_same_summary(run, expected):
    facts = json.loads((expected / "summary.json").read_text())
    assert run.summary["rounds"] == facts.pop("rounds")
    for part, values in facts.items():  # the guarantee of a private run, and the scores of others
        for key, value in values.items():
            close = value if isinstance(value, str) else pytest.approx(value, rel=1e-4)
            assert run.summary[part][key] == close, key


def test_every_target_that_a_stored_config_can_name_is_found():
    for target in (STORED / "fa9d68e/targets.txt").read_text().split():
        assert callable(locate(target, "_target_"))


@pytest.mark.parametrize(("release", "name"), runs("stopped", without=MISCODED))
@pytest.mark.slow
def test_a_stopped_run_ends_where_its_release_ended_it(release, name, unpack, upgrade):
    cluster = [folder for start, folder in CLUSTERS.items() if name.startswith(start)][:1]
    unpack(release, "tables", f"stopped/{name}", *cluster)
    bundles = sorted(Path().glob("*/sites/*"))
    spent = list(map(ledger, bundles))
    records = [(bundle / "record.jsonl").read_bytes() for bundle in bundles]

    words = [upgrade(Path(folder).absolute()) for folder in cluster]
    assert main(["resume", f"stopped/{name}", *words]) == 0

    run, expected = fedsim.load(f"stopped/{name}"), STORED / release / "expected" / name
    assert_same_fit(run, expected)
    if name not in MEAN_PREDICTED:
        assert_same_summary(run, expected)
        assert_same_predictions(run, expected)
    assert list(map(ledger, bundles)) == spent
    for bundle, before in zip(bundles, records, strict=True):
        after = (bundle / "record.jsonl").read_bytes()
        assert after.startswith(before) and after != before


@pytest.mark.parametrize("name", MISCODED)
def test_a_stopped_run_whose_model_lacks_a_column_is_refused(name, unpack, capsys):
    unpack("fa9d68e", "tables", f"stopped/{name}")
    assert main(["resume", f"stopped/{name}"]) != 0
    assert "left a column out" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("release", "name"), runs("finished"))
@pytest.mark.slow
def test_a_finished_run_predicts_as_its_release_did_and_is_reported(release, name, unpack):
    unpack(release, "tables", f"finished/{name}")
    run, expected = fedsim.load(f"finished/{name}"), STORED / release / "expected" / name
    assert len(run.history) == run.summary["rounds"]
    assert_same_predictions(run, expected)
    if name in REPORTED.split():
        assert main(["report", f"finished/{name}"]) == 0


@pytest.mark.parametrize(
    ("site", "method"), [("budgeted/sites/a", "dp_sgd"), ("masked/sites/a", "cox")]
)
def test_a_sites_record_is_shown(site, method, unpack, capsys):
    unpack("fa9d68e", site)
    assert main(["cluster", "log", site]) == 0
    assert method in capsys.readouterr().out


@pytest.mark.slow
def test_sites_of_format_2_remember_all_and_go_on(unpack, monkeypatch, tmp_path):
    unpack("format2", ".")
    sites = ["north", "south", "west"]
    Wire(Members(tmp_path / "server", tmp_path / "ana", sites)).plug_in(monkeypatch)
    assert main(["resume", "stopped"]) == 0
    table = pd.concat(pd.read_csv(f"files/{site}.csv") for site in sites)
    x = np.column_stack([np.ones(len(table)), table[["age", "smoker"]]])
    estimates = pd.read_csv("stopped/coefficients.csv")["estimate"]
    np.testing.assert_allclose(x.T @ (table["died"] - expit(x @ estimates)), 0, atol=0.02)

    configure(tmp_path / "north", approval="auto")
    Wire(Members(tmp_path / "server", tmp_path / "ana", sites)).plug_in(monkeypatch)
    words = ["runtime=flower", "runtime.cluster=ana", "data=csv"]
    with pytest.raises(fedsim.InputError, match=r"answered before, I\(age<60.*refusal 2 of"):
        fedsim.run([*words, "data.formula=sbp ~ I(age < 60)"])
    spent = Ledger(
        tmp_path / "north/ledger.json", Budget(epsilon=8, delta=1e-5, unit="example")
    ).spent()
    assert spent == pytest.approx(1, rel=1e-2)
    for command in ("cluster log north", "report older", "report private"):
        assert main(command.split()) == 0


def test_a_sites_ledger_holds_what_its_run_spent():
    path = STORED / "fa9d68e/budgeted/sites/a/ledger.json"
    opened = Ledger(path, Budget(epsilon=4, delta=1e-5, unit="example"))
    assert opened.spent() == pytest.approx(4, rel=1e-3)


def test_a_finished_run_predicts_and_is_reported(format1):
    found = fedsim.load("finished").predict("table.csv")["prediction"]
    pd.testing.assert_series_equal(found, pd.read_csv("predictions.csv")["prediction"])
    assert main(["report", "finished"]) == 0


def test_a_stopped_private_run_ends_as_if_it_had_not_stopped(format1):
    assert main(["resume", "stopped"]) == 0
    found, expected = map(pd.read_csv, ("stopped/coefficients.csv", "unstopped_coefficients.csv"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["at_sites", "at_sites_private"])
def test_a_run_stopped_at_its_sites_ends_as_if_it_had_not_stopped(name, format1, upgrade):
    bundles = sorted(Path("cluster/sites").iterdir())
    for bundle in bundles:  # without the key they get the default, for which they have too few rows
        configure(bundle, min_cell=None)
    if name == "at_sites_private":  # the run took all of this, so a second charge would be refused
        configure(bundles[0], budget={"epsilon": 4, "delta": 1e-5, "unit": "client"}, methods=None)
    spent = list(map(ledger, bundles))
    assert main(["resume", name, upgrade(Path("cluster").absolute())]) == 0
    found, expected = map(pd.read_csv, (f"{name}/coefficients.csv", f"{name}_coefficients.csv"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
    assert list(map(ledger, bundles)) == spent


@pytest.mark.parametrize(
    ("folder", "parts"), [("format1", ["."]), ("fa9d68e", ["tables", "comparison"])]
)
@pytest.mark.slow
def test_a_comparison_keeps_its_runs_and_gives_its_table_again(folder, parts, unpack):
    unpack(folder, *parts)
    before, runs = pd.read_csv("comparison/table.csv"), list(Path("comparison/runs").iterdir())
    assert main(shlex.split(Path("comparison/command.txt").read_text())[1:]) == 0
    after = pd.read_csv("comparison/table.csv")
    pd.testing.assert_frame_equal(pd.read_csv("comparison/earlier/1/table.csv"), before)
    pd.testing.assert_frame_equal(after[["method", "test_mse"]], before[["method", "test_mse"]])
    scores = sorted(fedsim.load(run).summary["metrics"]["test_mse"] for run in runs)
    assert scores == pytest.approx(sorted(before["test_mse"]))


def test_a_ledger_knows_what_was_spent(format1):
    opened = Ledger(Path("ledger.json"), Budget(epsilon=9, delta=1e-5, unit="client"))
    assert opened.spent() == pytest.approx(4, rel=1e-5)  # μ = 1/σ, and σ(4, 1e-5) = 1.081162


def test_a_stopped_search_ends_at_the_fits_that_it_would_have_found(format1):
    assert main(["resume", "stopped_search"]) == 0
    summary = fedsim.load("stopped_search").summary
    assert summary["rounds"] > 12
    assert summary["result"]["converged"]
    bic = [each["bic"] for each in summary["result"]["candidates"]]
    assert bic == pytest.approx([100.870341, 96.323925, 108.708100], abs=1e-4)


def test_a_models_file_of_format_2_gives_each_client_its_whole_module(unpack):
    unpack("format2", "slim")
    stored = load_file("slim/model.safetensors")
    own = fedsim.load("slim", model=with_frozen_body()).module("1")
    np.testing.assert_array_equal(own.body[0].weight, np.eye(6, 4))
    np.testing.assert_array_equal(own.head.weight.detach(), stored["head.weight"])
    np.testing.assert_allclose(own.head.bias.detach(), stored["head.bias"] + 2)


def test_a_copy_of_an_earlier_option_still_states_the_examples_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conf/data").mkdir(parents=True)
    option = "defaults: [gapminder]\n_target_: fedsim.data.readers.gapminder.Gapminder"
    Path("conf/data/copied.yaml").write_text(option)
    assert load_config(["data=copied"]).strategy.components == 4
