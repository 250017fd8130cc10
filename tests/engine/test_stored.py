"""Files of each stored format must go on opening. Those in tests/stored/ are never written again.

The keys there were made for these tests, and no server accepts them.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.cluster import server
from fedsim.cluster.budget import Budget, Ledger
from fedsim.cluster.folder import Cluster
from tests.support.sites import Wire, configure, ledger


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parents[1].glob("stored/*")), ids=lambda p: p.name
)
def stored(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for file in (*tmp_path.rglob("config.yaml"), *tmp_path.rglob("plan.json")):
        file.write_text(file.read_text().replace("HERE", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def test_a_finished_run_predicts_and_is_reported():
    found = fedsim.load("finished").predict("table.csv")["prediction"]
    pd.testing.assert_series_equal(found, pd.read_csv("predictions.csv")["prediction"])
    assert main(["report", "finished"]) == 0


def test_a_stopped_private_run_ends_as_if_it_had_not_stopped():
    assert main(["resume", "stopped"]) == 0
    found, expected = map(pd.read_csv, ("stopped/coefficients.csv", "unstopped_coefficients.csv"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["at_sites", "at_sites_private"])
def test_a_run_stopped_at_its_sites_ends_as_if_it_had_not_stopped(name, monkeypatch):
    cluster = Cluster.open(Path("cluster").absolute())
    bundles = [cluster.bundle(site) for site in cluster.sites]
    if name == "at_sites_private":  # the run took all of this, so a second charge would be refused
        configure(bundles[0], budget={"epsilon": 4, "delta": 1e-5, "unit": "client"})
    spent = list(map(ledger, bundles))
    monkeypatch.setattr(server, "control", Wire)
    assert main(["resume", name]) == 0
    found, expected = map(pd.read_csv, (f"{name}/coefficients.csv", f"{name}_coefficients.csv"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
    assert list(map(ledger, bundles)) == spent


def test_a_comparison_keeps_its_runs_and_gives_its_table_again():
    before, runs = pd.read_csv("comparison/table.csv"), list(Path("comparison/runs").iterdir())
    assert main(Path("comparison/command.txt").read_text().split()[1:]) == 0
    after = pd.read_csv("comparison/table.csv")
    pd.testing.assert_frame_equal(after[["method", "test_mse"]], before[["method", "test_mse"]])
    scores = sorted(fedsim.load(run).summary["metrics"]["test_mse"] for run in runs)
    assert scores == pytest.approx(sorted(before["test_mse"]))


def test_a_ledger_knows_what_was_spent():
    opened = Ledger(Path("ledger.json"), Budget(epsilon=9, delta=1e-5, unit="client"))
    assert opened.spent() == pytest.approx(4, rel=1e-5)  # μ = 1/σ, and σ(4, 1e-5) = 1.081162


def test_a_stopped_search_ends_at_the_fits_that_it_would_have_found():
    assert main(["resume", "stopped_search"]) == 0
    summary = fedsim.load("stopped_search").summary
    assert summary["rounds"] > 12
    assert summary["result"]["converged"]
    bic = [each["bic"] for each in summary["result"]["candidates"]]
    assert bic == pytest.approx([100.870341, 96.323925, 108.708100], abs=1e-4)
