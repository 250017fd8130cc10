"""Files of each stored format must go on opening. Those in stored/ are never written again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.cli import main
from fedsim.cluster.budget import Budget, Ledger


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("stored/*")), ids=lambda p: p.name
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


def test_a_ledger_knows_what_was_spent():
    ledger = Ledger(Path("ledger.json"), Budget(epsilon=9, delta=1e-5, unit="client"))
    assert ledger.spent() == pytest.approx(4, rel=1e-5)  # μ = 1/σ, and σ(4, 1e-5) = 1.081162
