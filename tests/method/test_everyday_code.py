"""Modules and methods as people write them, where a quiet mismatch would give wrong numbers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fedsim.clients.sgd import FedAvgClient
from fedsim.strategies.sgd.fedavg import FedAvg
from torch import nn
from torch.nn import functional

import fedsim
from tests.support import loops

COLUMN_LOSSES = {
    "mean": lambda outputs, y: ((outputs - y) ** 2).mean(),
    "rows": lambda outputs, y: ((outputs - y) ** 2).mean(1),
    "huber": functional.huber_loss,
    "binary": functional.binary_cross_entropy_with_logits,
}


def with_loss(function, width=1):
    class Net(nn.Linear):
        def loss(self, outputs, y):
            return function(outputs, y)

    return Net(4, width)


@pytest.mark.parametrize("name", [*COLUMN_LOSSES, "flat"])
def test_an_own_loss_gets_the_target_in_the_shape_that_it_is_written_for(train, name):
    net = with_loss(COLUMN_LOSSES.get(name, lambda outputs, y: (outputs[:, 0] - y) ** 2))
    rows = loops.problem(3)[1]
    data = {
        k: (x, x[:, 0].sigmoid() if name == "flat" else x[:, :1].sigmoid())
        for k, (x, _) in rows.items()
    }
    expected = loops.fedavg(net, data, 2, loss=lambda m, x, y: m.loss(m(x), y).mean())
    loops.assert_ends_at(train(net, data, "rounds=2"), expected)


def make():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))


def test_the_given_code_is_used_though_its_name_has_gone_to_other_code(train, monkeypatch):
    first = make
    monkeypatch.setitem(globals(), "make", loops.Net)
    run = train(first, loops.problem(2)[1], "rounds=1")
    for each in (run, fedsim.load(run.folder, [__name__], model=first)):
        assert isinstance(each.module()[1], nn.ReLU)


@dataclass
class Unclipped(FedAvgClient):
    def train(self, request, cohort):
        changes = self.trainer.sgd(request["parameters"], cohort, self)[0]
        return fedsim.Reply({"weight": len(cohort)}, updates=changes)


def test_the_clip_holds_for_a_train_of_ones_own(train):
    net, data = loops.problem(3)
    start = loops.vector(net)
    changes = torch.stack([loops.change(net, start, rows) for rows in data.values()])
    assert changes.norm(dim=1).min() > 0.01
    words = f"rounds=1 strategy.clip=0.01 strategy.client._target_={__name__}.Unclipped"
    expected = start + 0.01 * functional.normalize(changes).mean(0)
    loops.assert_ends_at(train(net, data, words), expected)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_callers_mode_does_not_reach_training(train, mode):
    net, data = loops.problem(2)
    with mode():
        run = train(net, data, "rounds=1")
    loops.assert_ends_at(run, loops.fedavg(net, data, 1))


@dataclass
class Counting(Unclipped):
    def initial_state(self):
        return {"best": 0}


@dataclass(kw_only=True)
class Listing(FedAvg):
    def report(self, state):
        return fedsim.Report(result={"order": np.arange(3)})


def test_plain_numbers_are_state_and_arrays_are_results(train):
    halves = f"strategy._target_={__name__}.Listing strategy.client._target_={__name__}.Counting"
    assert train(*loops.problem(2), f"rounds=1 {halves}").summary["result"]["order"] == [0, 1, 2]


@dataclass
class Summing(FedAvgClient):
    def train(self, request, cohort):
        changes = self.trainer.sgd(request["parameters"], cohort, self)[0]
        return fedsim.Reply({"weight": len(cohort)}, updates=changes.sum(0))


def test_updates_that_are_summed_already_are_refused(train):
    with pytest.raises(fedsim.InputError, match="needs a row for each"):
        train(*loops.problem(2), f"rounds=1 strategy.client._target_={__name__}.Summing")


def test_rows_without_a_label_are_no_class(train):
    net, data = loops.problem(2)
    data["0"][1][0] = -100
    with pytest.raises(fedsim.InputError, match="marks a row with none"):
        train(net, data, "rounds=1")


def test_a_central_test_set_has_no_worst_tenth(train):
    net, data = loops.problem(3)
    metrics = train(net, {"train": data, "test": data["0"]}, "rounds=1").summary["metrics"]
    assert metrics["test_rows"] == 12 and "test_accuracy_spread" not in metrics


def test_rounds_in_which_a_rule_was_the_mean_are_counted(train):
    words = "rounds=6 aggregate=trimmed_mean aggregate.share=0.2 participation.dropout=0.4"
    run = train(*loops.problem(), words)
    few = run.history["clients"].between(1, 4).sum()
    assert 0 < few < 6 and f"In {few} of the 6 rounds" in " ".join(run.summary["warnings"])


def pairwise(outputs, y):
    return ((outputs - outputs[:, 0]) - (y[:, None] - y)).square().mean()


def one_hot(outputs, y):
    return -((y[:, None] == torch.arange(2)) * outputs.log_softmax(1)).sum(1)


@pytest.mark.parametrize(("function", "width"), [(pairwise, 1), (one_hot, 2)])
def test_a_loss_that_broadcasts_on_purpose_keeps_its_flat_target(train, function, width):
    net, rows = with_loss(function, width), loops.problem(3)[1]
    data = {k: (x, x[:, 0] if width == 1 else (x[:, 0] > 0).long()) for k, (x, _) in rows.items()}
    expected = loops.fedavg(net, data, 2, loss=lambda m, x, y: m.loss(m(x), y).mean())
    loops.assert_ends_at(train(net, data, "rounds=2"), expected)
