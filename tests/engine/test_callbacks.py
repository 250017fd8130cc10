"""What a run tells the program that started it."""

import json

import pytest
from hydra.experimental.callback import Callback

import fedsim
from fedsim.cli import main
from tests.support.studies import cohort

SMALL = ["data=mixture", "data.clients=6", "data.rows=10", "strategy=fedavg", "rounds=3"]
RETURNED = []


class Recorder(Callback):
    def on_job_end(self, config, job_return, **_):
        RETURNED.append(job_return.return_value)


def test_a_callback_gets_each_rounds_line(tmp_path):
    lines = []
    fedsim.run([*SMALL, f"out={tmp_path}/run"], on_round=lines.append)
    stored = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert lines == list(map(json.loads, stored))


@pytest.mark.parametrize(("fraction", "part"), [(0.2, "validation"), (0, "train")])
@pytest.mark.slow
def test_a_sweeps_jobs_give_their_scores(tmp_path, fraction, part):
    RETURNED.clear()
    words = [f"+hydra.callbacks.own._target_={__name__}.Recorder", "strategy.lr=0.01,0.1"]
    words += [f"data.validation_fraction={fraction}", f"out={tmp_path}/sweep"]
    assert main(["run", "-m", *SMALL, *words]) == 0
    runs = [fedsim.load(tmp_path / f"sweep/{job}") for job in range(2)]
    assert [run.summary["metrics"][f"{part}_mse"] for run in runs] == RETURNED


@pytest.mark.parametrize(
    ("fraction", "message"),
    [(0, "Add data.validation_fraction"), (0.2, "hydra.sweeper.direction=minimize")],
)
@pytest.mark.slow
def test_a_search_must_aim_the_right_way(tmp_path, monkeypatch, capsys, fraction, message):
    monkeypatch.setattr("fedsim.comparisons.sweep._direction", lambda sweeper: "maximize")
    words = [f"data.validation_fraction={fraction}", f"out={tmp_path}/sweep"]
    assert main(["run", "-m", *SMALL, *words]) != 0
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_search_goes_by_any_metric_on_the_validation_rows(tmp_path, monkeypatch):
    RETURNED.clear()
    monkeypatch.setattr("fedsim.comparisons.sweep._direction", lambda sweeper: "maximize")
    cohort().to_csv(tmp_path / "t.csv", index=False)
    words = [f"+hydra.callbacks.own._target_={__name__}.Recorder", "metric=auc", "strategy=glm"]
    words += ["data=csv", f"data.path={tmp_path}/t.csv", "data.client=site", "data.formula=ill~age"]
    assert main(["run", "-m", *words, "data.validation_fraction=0.3", f"out={tmp_path}/s"]) == 0
    assert [fedsim.load(tmp_path / "s/0").summary["metrics"]["validation_auc"]] == RETURNED


@pytest.mark.slow
def test_a_search_goes_on_past_a_job_that_diverges(tmp_path, monkeypatch):
    RETURNED.clear()
    monkeypatch.setattr("fedsim.comparisons.sweep._direction", lambda sweeper: "minimize")
    words = [f"+hydra.callbacks.own._target_={__name__}.Recorder", "strategy.lr=1e9"]
    assert (
        main(["run", "-m", *SMALL, *words, "data.validation_fraction=0.2", f"out={tmp_path}/s"])
        == 0
    )
    assert [float("inf")] == RETURNED
