"""A comparison of a user's module: where its runs start, and which way its metric is better."""

import importlib
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedsim.cli import main
from fedsim.comparisons import store
from fedsim.report.scoring import usual_direction
from tests.support.helpers import save, unequal_table


class Pretrained(nn.Module):
    def __init__(self, kept_as):
        super().__init__()
        self.head, weights = nn.Linear(3, 1), torch.tensor(np.load("weights.npy"))
        is_parameter = kept_as != "attribute"
        self.weights = nn.Parameter(weights, kept_as == "trained") if is_parameter else weights

    def forward(self, x):
        return self.head(x * self.weights)


HELD = nn.Linear(3, 1)


def held():
    return HELD


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedsim.report.page.write", lambda *arguments: None)  # it is slow
    data = save(unequal_table(), tmp_path).replace("fraction=0", "fraction=0.3")

    def scores(words, out="out"):
        assert main(["compare", *f"{data} rounds=2 seed=0 out={out} {words}".split()]) == 0
        return pd.read_csv(f"{out}/table.csv")["test_mse"].tolist(), capsys.readouterr().err

    return scores


@pytest.mark.parametrize("kept_as", ["trained", "frozen", "attribute"])
@pytest.mark.slow
def test_a_run_is_reused_only_from_the_same_weights(compare, kept_as):
    words = f"strategy=fedavg model._target_={__name__}.Pretrained model.kept_as={kept_as}"
    found = []
    for value, is_reused in ((1, False), (2, False), (2, True), (1, True)):
        np.save("weights.npy", np.full(3, value, np.float32))
        scores, said = compare(words)
        assert ("already done" in said) == is_reused
        found += scores
    assert found[0] == found[3] != found[1] == found[2]


@pytest.mark.slow
def test_every_run_starts_from_a_held_module_as_it_was(compare):
    words = f"method=a,b strategy=fedavg b:strategy.lr=0.05 model._target_={__name__}.held"
    both, _ = compare(words)
    assert both[1:] == compare(words.replace("a,b", "b"), "other")[0]


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        (
            "higher",
            "test_accuracy macro_f1 test_f1_score test_precision_at_5 result.log_likelihood",
        ),
        ("lower", "test_log_loss privacy.rmse gradient_norm test_mse_spread.worst_decile rounds"),
        (None, "merit test_normalised_gain accuracy_drop neg_log_likelihood test_glaucoma cubic"),
        (None, "test_accuracy_spread.std test_error_reduction test_predicted_share"),
    ],
)
def test_only_a_familiar_score_has_a_direction(direction, names):
    assert {usual_direction(name) for name in names.split()} == {direction}


def test_code_that_was_edited_but_not_imported_again_is_not_stored_as_the_edit(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_later.py").write_text("RATE = 1")
    first = store._of_own("edited_later", tmp_path)
    module = importlib.import_module("edited_later")
    assert store._of_own("edited_later", tmp_path) == first
    file.write_text("RATE = 20")
    stale = store._of_own("edited_later", tmp_path)
    importlib.reload(module)
    reloaded = store._of_own("edited_later", tmp_path)
    del sys.modules["edited_later"]
    assert first != stale != reloaded == store._of_own("edited_later", tmp_path)
