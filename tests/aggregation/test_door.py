"""Ordinary mistakes in a user's method must not make its guarantee false."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim.cli import main
from fedsim.privacy.mechanism import Mechanism

SMALL = "data=mixture data.clients=6 data.rows=4 strategy=own privacy=gaussian rounds=3"


@dataclass
class Server(fedsim.Strategy):
    def update(self, state, reply):
        return state | ({"means": reply["means"]} if reply.sums else {})

    def private_form(self):
        return fedsim.PrivateForm(1.0, statistics=(fedsim.Statistic("train", "means", 99, 0.5, 3),))

    def report(self, state):
        return fedsim.Report({"means": state.get("means", np.zeros(1)).tolist()})


@dataclass
class Client(fedsim.Client):
    def train(self, request, cohort):
        rows = self.site.train.of(cohort.index)
        means = np.add.reduceat(rows.y**2, rows.offsets[:-1]) / cohort.sizes
        gradients = self.trainer.gradients(request["parameters"], cohort)[0]
        return fedsim.Reply(updates=gradients, terms={"means": means[:, None]})


@pytest.fixture(autouse=True)
def own_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conf/strategy").mkdir(parents=True)
    block = {"_target_": f"{__name__}.Server", "client": {"_target_": f"{__name__}.Client"}}
    Path("conf/strategy/own.yaml").write_text(json.dumps(block))


@pytest.fixture
def by_row(monkeypatch):
    for half in (Server, Client):
        monkeypatch.setattr(half, "unit", "example")


def test_a_cohort_of_the_strategys_own_is_not_amplified(run, monkeypatch):
    monkeypatch.setattr(Server, "private_form", lambda _: fedsim.PrivateForm(1.0))
    monkeypatch.setattr(Server, "cohort", lambda *_: np.arange(3))
    with pytest.raises(fedsim.RunError, match="picks its own cohort"):
        run(SMALL, "participation=poisson participation.per_round=1")


def test_a_row_that_asks_for_its_rows_gets_only_itself(run, by_row, monkeypatch):
    monkeypatch.setattr(Mechanism, "_noisy_statistic", lambda _, total, *rest: np.array(total))
    # The 24 targets are scaled to variance 1.
    assert run(SMALL, "participation=all").summary["result"]["means"] == pytest.approx([24])


def test_rows_cannot_share_their_clients_state(run, by_row, monkeypatch):
    monkeypatch.setattr(Client, "initial_state", lambda _: {"m": np.zeros(1)})
    with pytest.raises(fedsim.InputError, match="one row could move the others"):
        run(SMALL)


def test_a_term_whose_shape_varies_is_refused(run, monkeypatch):
    def train(client, request, cohort):
        means = np.ones((len(cohort), 1 if cohort.ids[0] else 5))
        return fedsim.Reply(updates=np.zeros((len(cohort), 6)), terms={"means": means})

    monkeypatch.setattr(Client, "train", train)
    with pytest.raises(fedsim.RunError, match="A sum must have one shape"):
        run(SMALL, "privacy.noise_source=entropy")


def test_a_round_that_nobody_answers_has_no_sums(run):
    assert 0 in set(run(SMALL, "participation=all participation.dropout=0.95").history["clients"])


def test_sums_beside_the_own_models_are_listed(run, monkeypatch):
    monkeypatch.setattr(Client, "personal", lambda *_: None)
    monkeypatch.setattr(Client, "export", lambda client, *_: fedsim.Reply({"raw": 1.0}))
    assert "'raw'" in " ".join(run(SMALL).summary["privacy"]["not_covered"])


def test_a_run_without_a_record_of_its_questions_says_so(run):
    folder = run(SMALL).folder
    for name in ("summary.json", "checkpoint/server/uncovered.json"):
        (folder / name).unlink()
    assert main(["resume", str(folder), "--trust", __name__]) == 0
    assert "before this resume" in " ".join(fedsim.load(folder).summary["privacy"]["not_covered"])


def test_statistics_that_were_finished_early_do_not_go_on(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(Server, "metrics", lambda *_: signal.raise_signal(signal.SIGINT) or {})
        assert main(["run", *SMALL.split(), "out=run"]) == 130
    assert main(["resume", "run", "rounds=1", "--trust", __name__]) == 0
    assert main(["resume", "run", "rounds=3", "--trust", __name__]) == 2
    assert "last releases of its statistics" in capsys.readouterr().err
