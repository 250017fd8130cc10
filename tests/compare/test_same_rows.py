"""A comparison holds rows out, and scores all its methods on the same ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.comparisons.comparison import compare
from fedsim.comparisons.design import design
from tests.support.own_files import write

TABLE = ["data=csv", "data.path=t.csv", "data.client=site", "seed=0", "out=1.10"]
COLUMNS = [*TABLE, "data.target=y"]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Four sites, each with 40 complete rows of 50."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(200, 3)), columns=["x", "z", "y"])
    rows = rows.assign(site=np.arange(200) % 4, z=rows.z.mask(rows.index < 40))
    rows.assign(y=rows.y + rows.x + rows.site).to_csv("t.csv", index=False)


def held_out(*words):
    """By method, the numbers of training and test rows."""
    compare(words)
    runs = map(fedsim.load, Path("1.10/runs").iterdir())
    return {
        run.summary["strategy"]: tuple(run.clients[["train_rows", "test_rows"]].sum())
        for run in runs
    }


@pytest.mark.slow
def test_beside_a_method_of_inference_all_take_the_complete_rows():
    assert held_out(*COLUMNS, "strategy=pooled,glm") == {"pooled": (128, 32), "glm": (128, 32)}
    with pytest.raises(fedsim.InputError, match=r"can't take data\.missing=impute"):
        compare([*COLUMNS, "strategy=pooled,glm", "data.missing=impute"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [[], ["strategy=auto", "strategy.reml=false"], ["method=a,b", "b:reml=false"]]
)
def test_a_formula_picks_its_method(words):
    assert held_out(*TABLE, "data.formula=y ~ x + (1 | site)", *words) == {"mixed": (160, 40)}


@pytest.mark.slow
def test_a_method_that_is_picked_unasked_costs_the_others_no_rows(capsys):
    found = held_out(*COLUMNS, "rounds=2", "strategy.lr=0.1", "data.features=[z]")
    assert "mixed" not in found
    assert found["pooled"] == (160, 40)
    assert "Left out mixed: it needs complete rows" in capsys.readouterr().err


def test_cases_keep_their_spelling():
    assert design(["data.sheet=2024.1,2024.10"]).shared["data.sheet"] == ["2024.1", "2024.10"]
    write("experiment/mine.yaml", "out: 1e3\ncompare: {data.sheet: [1.1, 1.10], rounds: 1_0}")
    found = design(["experiment=mine"])
    assert found.out == "1e3"
    assert (found.shared["data.sheet"], found.shared["rounds"]) == (["1.1", "1.10"], ["10"])


@pytest.mark.slow
def test_inputs_that_leave_other_rows_are_no_rivals(capsys, monkeypatch):
    monkeypatch.setattr("fedsim.report.page.write", lambda *arguments: None)
    words = [*COLUMNS, "strategy=glm", "data.features=[x],[x,z]"]
    assert (compare(words)["difference"] == 0).all()
    said = capsys.readouterr().out
    assert "is best" not in said and "leave other rows" in said
    assert (compare([*words, "data.where='!is.na(z)'"])["difference"] == 0).sum() == 1
