"""Rows that are read as they are needed give what held rows give."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import fedsim
from fedsim.data import lazy
from fedsim.data.arrays.fetching import Fetcher
from fedsim.engine.experiment import resume
from tests.support import loops
from tests.support.helpers import assert_same_bits


@pytest.fixture
def reads(monkeypatch):
    """The number of rows in each read."""
    counts, read = [], Fetcher.read
    monkeypatch.setattr(Fetcher, "read", lambda self, i: counts.append(len(i)) or read(self, i))
    return counts


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 128 + 127 * (number % 2), (18, 20, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return f"data=image_folder data.path={tmp_path / 'pictures'} data.size=16 partition.clients=4"


@pytest.mark.parametrize(
    "words",
    [
        "data.scale=standard runtime.nodes=2",
        "strategy=ditto model=mlp",
        "strategy=dp_sgd privacy=gaussian privacy.noise_source=seed participation=cyclic",
        "strategy=glm model=linear data.scale=standard data.size=1 data.test_fraction=0.2",
    ],
)
@pytest.mark.slow
def test_an_image_folder_gives_the_same_bits(run, pictures, reads, words):
    held = run(pictures, words, "rounds=2")
    assert not reads
    assert_same_bits(held.folder, run(pictures, words, "rounds=2 data.lazy=true").folder)
    assert reads


@pytest.mark.slow
def test_workers_give_the_same_bits_and_a_run_that_held_its_rows_goes_on_lazily(
    run, pictures, reads, monkeypatch
):
    whole, stopped = (
        run(pictures, "rounds=3 data.lazy=true data.workers=2"),
        run(pictures, "rounds=1"),
    )
    monkeypatch.setattr(lazy, "MOST_HELD", 0)
    monkeypatch.setattr(lazy, "LEAST_ROW", 0)
    reads.clear()
    assert_same_bits(whole.folder, resume(stopped.folder, ["rounds=3"]).folder)
    assert reads


def test_a_data_set_is_read_a_batch_at_a_time(train, reads, monkeypatch):
    monkeypatch.setattr("fedsim.models.network.CHUNK", 200)
    monkeypatch.setattr("fedsim.training.batched.CHUNK", 200)
    net, data = loops.problem()
    sets = {
        name: torch.utils.data.Subset(TensorDataset(*rows), range(len(rows[1])))
        for name, rows in data.items()
    }
    loops.assert_ends_at(train(net, sets, "rounds=2 data.lazy=true"), loops.fedavg(net, data, 2))
    assert max(reads[1:]) <= 10  # the first block tells whether they are token ids


class Changing(torch.utils.data.Dataset):
    """Its row 5 is another from the given read on."""

    def __init__(self, read, row):
        self.rows, self.left, self.row = loops.problem(1)[1]["0"], read, row

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.left -= index == 5
        return self.row() if index == 5 and self.left < 1 else self.rows[0][index], index % 3


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (2, lambda: torch.zeros(4), r"row 5 .* differs from when it was first read"),
        (1, lambda: torch.zeros(3), r"row 5 .* has shape \(3,\)"),
        (1, lambda: torch.full((4,), np.nan), r"row 5 .* a value is missing"),
        (1, lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_row_is_named(train, workers, read, row, message):
    with pytest.raises(fedsim.InputError, match=message):
        train(loops.Net(), {"a": Changing(read, row)}, f"data.lazy=true data.workers={workers}")


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(4), self.tensors[1][index]


def test_a_data_set_that_draws_is_held_or_refused(train, reads, monkeypatch):
    net, data = loops.problem(1)
    sets = {"a": Jittered(*data["0"])}
    held = train(net, sets, "rounds=1 data.lazy=false")
    monkeypatch.setattr(lazy, "MOST_HELD", 0)
    monkeypatch.setattr(lazy, "LEAST_ROW", 0)
    assert_same_bits(held.folder, train(net, sets, "rounds=1").folder)
    assert not reads
    with pytest.raises(fedsim.InputError, match="draws at random"):
        train(net, sets, "data.lazy=true")
