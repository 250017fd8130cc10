"""Modules and data sets from Python, and what comes back."""

import copy
import sys
import types
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from fedsim.clients.sgd import LocalSgd
from matplotlib.figure import Figure
from torch import nn

import fedsim
from fedsim.engine.experiment import resume
from tests.support import loops
from tests.support.helpers import assert_same_bits, tensors, unequal_table


def test_a_module_goes_in_and_a_trained_one_comes_out(train):
    net, data = loops.problem()
    before, (x, y) = copy.deepcopy(net), data.pop("6")
    run = train(net, {"train": data, "test": (x, y)}, "rounds=3")
    assert torch.equal(loops.vector(net), loops.vector(before))
    assert type(run.module()) is loops.Net
    loops.assert_ends_at(run, loops.fedavg(net, data, 3))
    expected = loops.usual_loss(run.module(), x, y).item()
    assert run.summary["metrics"]["test_log_loss"] == pytest.approx(expected, rel=1e-5)
    assert run.summary["clients"] == 6
    with pytest.raises(fedsim.InputError, match=r"fedsim.load\(FOLDER, model=module\)"):
        fedsim.load(run.folder).module()
    with pytest.raises(fedsim.InputError, match="no model for each client"):
        run.module("0")


@pytest.mark.parametrize(
    ("words", "optimiser"),
    [
        ("optimizer=adamw", lambda p: torch.optim.AdamW(p, loops.LR, weight_decay=0.1)),
        ("momentum=0.5", lambda p: torch.optim.SGD(p, loops.LR, 0.5, weight_decay=0.1)),
    ],
)
@pytest.mark.parametrize("is_batched", [False, True])
def test_clipping_and_decay_equal_torchs(train, words, optimiser, is_batched):
    net, data = loops.problem()
    x, local = (
        loops.vector(net),
        f"{words} weight_decay=0.1 clip=0.3 schedule=exponential decay=0.5",
    )
    for lr in (0.1, 0.05, 0.025):

        def decayed(parameters, lr=lr):
            (made := optimiser(parameters)).param_groups[0]["lr"] = lr
            return made

        x = loops.fedavg(loops.with_vector(net, x), data, 1, optimiser=decayed, clip=0.3)
    if not is_batched:
        net.register_forward_hook(lambda *_: None)
    run = train(net, data, "rounds=3 " + " ".join(f"strategy.local.{w}" for w in local.split()))
    loops.assert_ends_at(run, x)


@dataclass
class OwnHead(LocalSgd):
    clip: str = "auto"

    def personal(self, request, cohort):
        return request["parameters"] + self.site.model.mask("head") * (1 + cohort.ids[:, None])


def test_a_personal_layer_alone_is_stored_for_each_client(train, tmp_path):
    net, data = loops.problem(3)
    run = train(net, data, f"rounds=1 strategy.client._target_={__name__}.OwnHead")
    assert {n for n in tensors(run) if "/" in n} == {"personal/head.weight", "personal/head.bias"}
    shared, own = run.module(), run.module(2)
    torch.testing.assert_close(own.head.bias, shared.head.bias + 3)
    torch.testing.assert_close(own.body[0].weight, shared.body[0].weight)
    x = data["2"][0]
    np.savez(tmp_path / "new.npz", x=x, client=["2"] * len(x))
    chances = run.predict(tmp_path / "new.npz").filter(like="probability")
    np.testing.assert_allclose(chances, own(x).softmax(1).detach(), atol=1e-5)


def test_a_central_test_set_is_said_to_score_no_personal_model(train):
    net, data = loops.problem(3)
    words = f"rounds=1 strategy.client._target_={__name__}.OwnHead"
    for test, is_told in ((data["0"], True), (data, False)):
        warnings = train(net, {"train": data, "test": test}, words).summary["warnings"]
        assert any("those of the global model" in each for each in warnings) == is_told


def test_a_layer_may_be_unfrozen_after_the_run(train):
    net, data = loops.problem(3)
    net.body.requires_grad_(False)
    run, expected = train(net, data, "rounds=2"), loops.with_vector(net, loops.fedavg(net, data, 2))
    net.requires_grad_(True)
    torch.testing.assert_close(run.module().state_dict(), expected.state_dict())


def given_data():
    return loops.problem()[1]


def given_module():
    return loops.problem()[0]


def test_functions_stand_in_for_the_objects_in_a_resume(train):
    whole, stopped = (train(*loops.problem(), f"rounds={n} evaluate_every=0") for n in (3, 1))
    with pytest.raises(fedsim.InputError, match=r"add data\.factory="):
        resume(stopped.folder, ["rounds=3"])
    words = [f"data.factory={__name__}.given_data", f"model._target_={__name__}.given_module"]
    assert_same_bits(whole.folder, resume(stopped.folder, ["rounds=3", *words]).folder)


@pytest.mark.parametrize(
    ("words", "model", "message"),
    [
        ("model=mlp", loops.Net, "so does the argument `model`"),
        ("data=mnist", None, "so does the argument `data`"),
        ("runtime=ray", None, "Only runtime=local"),
        ("", "mlp", "as in model=mlp"),
        ("", lambda: loops.Net(), "top level"),
        ("strategy.local.decay=0.9", None, "schedule=exponential"),
    ],
)
def test_refusals(train, words, model, message):
    with pytest.raises(fedsim.InputError, match=message):
        train(model, given_data(), words)


def test_a_run_shows_itself_and_its_history_draws_lines(tmp_path):
    table = unequal_table().assign(site=lambda t: "<b>" + t["site"].astype(str))
    words = ["data.client=site", "data.target=y", "rounds=9", "evaluate_every=3"]
    run = fedsim.run([*words, f"out='{tmp_path}/<i>'"], table, model=nn.Linear(3, 1))
    page = run._repr_html_()
    assert f"{run.summary['metrics']['test_mse']:.4g}" in page
    assert "<i>" not in page
    history = run.history
    scored = history["test_mse"].dropna()
    for draw in (
        lambda axes: history.plot(x="round", y="test_mse", ax=axes),
        lambda axes: history.set_index("round")["test_mse"].plot.line(ax=axes),
    ):
        (line,) = draw(Figure().subplots()).lines
        np.testing.assert_allclose(line.get_xydata().T, [[3, 6, 9], scored])
    (dots,) = history.plot.scatter(x="round", y="test_mse", ax=Figure().subplots()).collections
    assert dots.get_offsets()[:, 1].compressed().tolist() == scored.tolist()
    assert history["test_mse"].count() == 3


CELL = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
    def forward(self, x):
        return {} * super().forward(x)
"""


@pytest.mark.slow
def test_a_comparison_gives_its_table_and_sees_a_notebooks_edits(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cells", cells := types.ModuleType("cells"))
    words = "strategy=fedavg,fedbuff clock=simulated data.client=site data.target=y rounds=4 seed=0"
    words, scores = f"{words} out={tmp_path / 'out'}", []
    for factor in (1, 0):
        exec(CELL.format(factor), vars(cells))
        table = fedsim.compare(words, data=unequal_table(), model=cells.Net)
        scores.append(table["test_mse"])
    assert table["method"].tolist() == ["fedavg", "fedbuff"]
    assert scores[0].nunique() == 2
    assert scores[1].nunique() == 1  # a module that gives only zeros can tell no methods apart
    saved = pd.read_csv(tmp_path / "out/table.csv")
    assert table["test_mse"].tolist() == pytest.approx(saved["test_mse"].tolist())
    page = (tmp_path / "out/report.html").read_text()
    assert "against megabytes uploaded" in page
    assert "against simulated seconds" in page


@pytest.mark.slow
@pytest.mark.parametrize("by_pixel", [False, True])
def test_scores_of_a_whole_set_come_from_summed_states(train, by_pixel):
    from torchmetrics import classification as kinds

    net, data = loops.problem()
    if by_pixel:
        net = nn.Conv1d(1, 3, 1)
        data = {
            k: (x[:, None], x.round().long().clamp(0, 2).where(x < 2.5, -100))
            for k, (x, _) in data.items()
        }
    net.summed_metrics = {"f1": kinds.MulticlassF1Score(3), "miou": kinds.MulticlassJaccardIndex(3)}
    run = train(net, {"train": data, "test": data}, "rounds=2 runtime.nodes=3")
    x, y = map(torch.cat, zip(*data.values(), strict=True))
    predicted, y = run.module()(x).argmax(1)[y >= 0], y[y >= 0]
    both, either = (
        np.array([join(predicted == k, y == k).sum() for k in range(3)])
        for join in (torch.logical_and, torch.logical_or)
    )
    for scores in (run.summary["metrics"], run.history.iloc[-1]):
        assert scores["test_miou"] == pytest.approx(np.mean(both / either))
        assert scores["test_f1"] == pytest.approx(np.mean(2 * both / (either + both)))
    for unfit in (kinds.MulticlassAUROC(3), kinds.MulticlassF1Score(3, average=None)):
        net.summed_metrics = {"unfit": unfit}
        with pytest.raises(fedsim.InputError, match="one number from summed states"):
            train(net, data)
    net.summed_metrics = {"accuracy": kinds.MulticlassAccuracy(3)}
    with pytest.raises(fedsim.InputError, match="'accuracy' is taken"):
        train(net, data)


@pytest.mark.parametrize("width", [1, 2])
def test_a_summed_metric_gets_two_classes_in_the_form_that_it_takes(train, width):
    from torchmetrics import classification as kinds

    net, x = nn.Conv1d(1, width, 1), torch.randn(40, 1, 3)
    y = (x[:, 0] + torch.randn(40, 3) > 0).long()
    y[::2, 2] = -100
    net.summed_metrics = {
        "f1": kinds.BinaryF1Score(),
        "recall": kinds.MulticlassRecall(2),
        "exact": kinds.MulticlassExactMatch(2),
    }
    run = train(net, {"a": (x[:25], y[:25]), "b": (x[25:], y[25:])}, "rounds=1")
    outputs, scores = run.module()(x), run.summary["metrics"]
    predicted = outputs[:, 0] > 0 if width == 1 else outputs.argmax(1) == 1
    right = predicted == y
    f1 = 2 * right[y == 1].sum() / (predicted[y >= 0].sum() + (y == 1).sum())
    assert scores["train_f1"] == pytest.approx(f1)
    assert scores["train_recall"] == pytest.approx(
        np.mean([right[y == k].float().mean() for k in (0, 1)])
    )
    assert scores["train_exact"] == pytest.approx((right | (y < 0)).all(1).float().mean())
