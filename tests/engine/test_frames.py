"""A DataFrame in place of a file."""

import shlex

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.engine.experiment import resume

WORDS = ["data.client=site", "data.target=y", "data.split=last:day", "strategy=glm"]


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), np.arange(60)
    columns = {
        "site": pd.Categorical(rows % 3),
        "dose": rng.normal(size=60),
        "kind": pd.Categorical(rng.choice(["b", "a", None], 60), ["b", "unused", "a"]),
        "flag": rng.random(60) < 0.5,
        "maybe": pd.array(rng.choice([True, False, None], 60), "boolean"),
        "count": pd.array(rng.choice([1, 2, 5, None], 60), "Int64"),
        "weight": pd.array(rng.choice([0.5, 2.25, 3.0, None], 60), "Float32"),
        "day": pd.date_range("2020-01-01", periods=60),
        "y": rng.normal(size=60),
    }
    return pd.DataFrame(columns).set_axis(rows[::-1] + 100)


def test_a_frame_gives_what_its_file_does(frame, tmp_path):
    before, file = frame.copy(), tmp_path / "rows.csv"
    frame.to_csv(file, index=False)
    ours = fedsim.run([*WORDS, f"out='{tmp_path}/a'"], data=frame)
    theirs = fedsim.run([*WORDS, f"out='{tmp_path}/b'", "data=csv", f"data.path='{file}'"])
    pd.testing.assert_frame_equal(ours.predict(file), theirs.predict(file))
    expected = theirs.predict(file).set_axis(frame.index)
    pd.testing.assert_frame_equal(ours.predict(frame.drop(columns="y")), expected)
    pd.testing.assert_frame_equal(frame, before)
    assert ours.predict(frame.reindex([101, 7, 100])).index.tolist() == [101, 100]


def test_a_resume_says_how_to_go_on_and_that_works(frame, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    words = [*WORDS[:3], "strategy=fedavg"]
    whole = fedsim.run([*words, "rounds=2", "out=whole"], data=frame)
    fedsim.run([*words, "rounds=1", "out=part"], data=frame)
    with pytest.raises(fedsim.InputError, match="to_parquet") as refusal:
        resume("part", ["rounds=2"])
    frame.to_parquet("rows.parquet", index=False)
    _, _, folder, *rest = shlex.split(str(refusal.value).splitlines()[-1])
    assert resume(folder, rest).summary["metrics"] == whole.summary["metrics"]


@pytest.mark.parametrize(
    ("word", "change", "message"),
    [
        ("data.path=a.csv", None, "Both data.path and a DataFrame"),
        ("data=npz", None, "data=csv or data=text"),
        ("data.sheet=a", None, "no use for data.sheet"),
        ("runtime=flower", None, "read files"),
        ("seed=0", lambda frame: frame.to_numpy(), "of type ndarray"),
        ("seed=0", lambda frame: "rows.csv", "data=csv data.path=FILE"),
        ("seed=0", lambda frame: frame.set_index("site"), "reset_index"),
        ("seed=0", lambda frame: frame.assign(dose=np.inf), "index 159, column dose"),
    ],
)
def test_refusals(frame, tmp_path, word, change, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run([*WORDS, word, f"out='{tmp_path}/a'"], data=change(frame) if change else frame)
