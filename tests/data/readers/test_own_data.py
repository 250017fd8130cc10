"""Torch data sets, images, LEAF's texts and targets of several values, as a Source."""

import json
import random
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from fedsim import InputError
from fedsim.base.settings import build
from fedsim.config.overrides import compose
from fedsim.data.dataset import partition_and_split
from fedsim.engine.experiment import resume

X = torch.arange(240.0).reshape(40, 2, 3) / 7
Y = torch.arange(40) % 2
TORCH = ("data=torch", "data.factory=own_rows.make")


def reader(*words):
    return build("data", compose(words)["data"])


def dealt(*words):
    tree = compose(words)
    data = build("data", tree["data"])
    return partition_and_split(data.load(), data, build("partition", tree["partition"]), 0)


@pytest.fixture
def give(monkeypatch):
    """Makes own_rows.make give this, and gives its reader."""

    def install(data, *words):
        module = types.ModuleType("own_rows")
        module.make = data if callable(data) else lambda: data
        monkeypatch.setitem(sys.modules, "own_rows", module)
        return reader(*TORCH, *words)

    return install


class Made(Dataset):
    def __init__(self, item, rows=4):
        self.item, self.rows = item, rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.item(index)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        [X.numpy(), Y.numpy()],
        (list(X), Y.tolist()),
        (X.clone().requires_grad_(), Y[:, None]),
        TensorDataset(X, Y),
        Subset(TensorDataset(X.flip(0), Y.flip(0)), range(39, -1, -1)),
        list(zip(X.numpy(), Y.tolist(), strict=True)),
        Stream(),
    ],
)
def test_every_form_gives_the_rows_as_they_are(give, data):
    source = give(data).load()
    np.testing.assert_array_equal(source.x, X.numpy(), strict=True)
    assert list(source.y) == ["0", "1"] * 20
    assert source.client is None and source.is_test is None and not source.warnings


def test_bytes_and_pictures_keep_their_values(give):
    pixels = np.arange(120, dtype=np.uint8).reshape(2, 4, 5, 3)
    np.testing.assert_array_equal(give((pixels, [0, 1])).load().x, pixels, strict=True)
    source = give(Made(lambda i: (Image.fromarray(pixels[i]), "ab"[i]), 2)).load()
    np.testing.assert_array_equal(source.x, pixels.transpose(0, 3, 1, 2))
    assert "ToTensor" in source.warnings[0]


def test_clients_and_test_rows(give):
    train = {10: (X[:3], Y[:3]), 2: TensorDataset(X[3:5], Y[3:5]), "none": Made(None, 0)}
    source = give({"test": {2: (X[5:6], Y[5:6])}, "train": train}).load()
    assert list(source.client) == ["10"] * 3 + ["2"] * 3
    assert source.is_test.tolist() == [False] * 5 + [True]
    assert "['none']" in source.warnings[0]
    with pytest.raises(InputError, match="name their own clients"):
        dealt(*TORCH, "partition.clients=3")


def test_random_rows_follow_the_split_seed_and_leave_the_generators_alone(give):
    def item(index):
        return torch.rand(2) + random.random() + np.random.rand(), index % 2  # noqa: NPY002

    before = torch.get_rng_state(), random.getstate()
    first, again = (give(Made(item)).load() for _ in range(2))
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    np.testing.assert_array_equal(first.x, again.x)
    assert (give(Made(item), "data.split_seed=1").load().x != first.x).all()
    assert "data.transform" in first.warnings[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Made(lambda i: (torch.ones(i + 1), 0)), r"row 1 .*shape \(2,\).*pad"),
        ({"a": (X, Y), "b": (X[:, 0], Y)}, r"\['b'\]: x has shape \(3,\)"),
        (Made(lambda i: (X[0], None)), "NoneType"),
        (Made(lambda i: ("words", 0)), "must hold rows of numbers"),
        (Made(lambda i: (X[0] / i, 0)), "row 0 .*missing, infinite"),
        (Made(lambda i: {}[i]), r"raised KeyError: 0 \(.*test_own_data.py, line"),
        ((X, Y[:3]), "40 rows in x and 3 in y"),
        ((Stream(), Stream()), '"train": ..., "test"'),
        (DataLoader(Stream()), r"\.dataset"),
        ({1: (X, Y), "1": (X, Y)}, "repeated"),
        ({"train": (X, Y), "val": (X, Y)}, "the part val"),
        ({}, "no rows"),
        (None, "NoneType"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_factory_refusals(give, data, message):
    with pytest.raises(InputError, match=message):
        give(data).load()


def test_rows_that_must_be_held_have_a_limit(give):
    reader = give(Made(lambda i: (torch.zeros(1000), 0), 10**7))
    reader.lazy = False
    with pytest.raises(InputError, match=r"37\.3 GiB .* held in memory is 8 GiB"):
        reader.load()


def test_one_data_set_runs_resumes_and_predicts(give, run, tmp_path):
    give(Made(lambda i: (X[i] / 30 + torch.rand(2, 3), int(Y[i])), 40))
    whole, part = run(*TORCH, "rounds=2"), run(*TORCH, "rounds=1")
    assert len(whole.clients) == 10
    part = resume(part.folder, ["rounds=2"], trust=["own_rows"])
    del sys.modules["own_rows"].make
    np.savez(tmp_path / "new.npz", x=X[:3].numpy())
    assert whole.predict(tmp_path / "new.npz").equals(part.predict(tmp_path / "new.npz"))


@pytest.mark.parametrize(
    ("y", "task", "expected"),
    [
        ([[0.5, 1], [2, 3]], "auto", "float64"),
        ([[0.0, 1], [1, 1]], "auto", "int64"),
        ([[True, True], [False, True]], "auto", "int64"),
        ([[[7, -100]], [[3, 9]]], "auto", "int64"),
        ([[-1, 4], [2, 3]], "regression", "float64"),
        ([[7.0, -100], [2, 3]], "classification", "int64"),
        ([[-1, 4], [2, 3]], "auto", "label -1.*data.task=regression"),
        ([[0.5, 4], [2, 3]], "classification", "label 0.5"),
        ([[np.nan, 4], [2, 3]], "auto", "row 0 .*missing"),
        ([[-100, -100], [-100, -100]], "auto", "Every label"),
    ],
)
def test_targets_of_any_shape(give, tmp_path, y, task, expected):
    x, task = [[1.0], [2.0]], f"data.task={task}"
    np.savez(tmp_path / "a.npz", x=x, y=y)
    (tmp_path / "a.json").write_text(json.dumps({"user_data": {"a": {"x": x, "y": y}}}))
    for each in (
        give((np.array(x), np.array(y)), task),
        reader("data=npz", f"data.path='{tmp_path}/a.npz'", task),
        reader("data=leaf", f"data.path='{tmp_path}/a.json'", task),
    ):
        if expected.endswith("64"):
            np.testing.assert_array_equal(each.load().y, np.array(y, expected), strict=True)
        else:
            with pytest.raises(InputError, match=expected):
                each.load()


def test_shaped_targets_are_dealt_with_their_rows(give):
    give((X, X[:, 0] * 2))
    ((_, parts),) = dealt(*TORCH, "partition=iid", "partition.clients=4").by_node([0, 4])
    for rows in (parts["train"], parts["test"]):
        np.testing.assert_array_equal(rows.y, rows.x[:, 0] * 2)
    with pytest.raises(InputError, match="partition=dirichlet deals rows by their one label"):
        dealt(*TORCH, "partition=dirichlet", "partition.clients=4")
    assert "one-hot" in give((X, torch.eye(2)[Y])).load().warnings[0]


def leaf(folder, x, y):
    (folder / "a.json").write_text(json.dumps({"user_data": {"a": {"x": x, "y": y}}}))
    return reader("data=leaf", f"data.path='{folder}'")


def test_characters_have_fixed_ids_and_a_space_is_a_class(tmp_path):
    text = leaf(tmp_path, ["a b", "\n~é"], [" ", "e"])
    assert text.load().vocabulary == 98
    assert text.load().x.tolist() == [[68, 3, 69], [2, 97, 1]]
    assert list(text.load().y) == [" ", "e"]
    assert any("1 of 6 characters are not printable" in each for each in text.load().warnings)
    with pytest.raises(InputError, match=r"row 1 .*as many characters"):
        leaf(tmp_path, ["a b", "a"], [" ", "e"]).load()
    with pytest.raises(InputError, match="must be numbers"):
        leaf(tmp_path, ["01.jpg"], [0]).load()
    numbers = leaf(tmp_path, ["1.5", "2"], [0, 1])
    assert numbers.load().vocabulary is None and numbers.load().x.tolist() == [[1.5], [2]]


def test_tweets_are_hashed_words_padded_with_zero(tmp_path):
    fields = ["1", "Mon Apr 06", "NO_QUERY", "a"]
    tweets = leaf(tmp_path, [[*fields, "123456789 So so!"], [*fields, "so " * 50]], [0, 1])
    x = tweets.load().x
    assert tweets.load().vocabulary == 10_000 and x.shape == (2, 32)
    assert x[0, 0] == 1 + 0xCBF43926 % 9_999  # the published check value of CRC-32
    assert x[0, 1] == x[0, 2] != x[0, 3] and not x[0, 4:].any() and (x[1] == x[0, 1]).all()


def test_images_are_torchvisions_and_a_folder_is_predicted(tmp_path, run):
    rng, root = np.random.default_rng(0), tmp_path / "images"
    for name in ("train/cat", "train/dog", "val/cat", "val/dog"):
        (root / name).mkdir(parents=True)
        for number in range(3):
            pixels = rng.integers(256, size=(9 + number, 12, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert("L" if number else "RGB").save(
                root / name / f"{number}.png"
            )
    steps = [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()]
    theirs = datasets.ImageFolder(root / "train", transforms.Compose(steps))
    (root / "train/cat/._0.png").write_text("a copy's litter")
    words = ("data=image_folder", f"data.path='{root}'")
    source = reader(*words, "data.size=8").load()
    np.testing.assert_array_equal(source.x[:6], np.stack([x for x, _ in theirs]))
    assert list(source.y) == [theirs.classes[y] for y in theirs.targets] * 2
    assert source.is_test.tolist() == [False] * 6 + [True] * 6

    trained = run(*words, "data.size=8 partition.clients=2 rounds=1 model=linear")
    assert trained.predict(root / "val")["file"][3] == str(root / "val/dog/0.png")
    with pytest.raises(InputError, match=r"12 × 10 pixels.*data\.size"):
        reader(*words).load()
    with pytest.raises(InputError, match="less than or equal to 4096"):
        reader(*words, "data.size=20000").load()
    (root / "val/dog/9.png").write_text("no image")
    with pytest.raises(InputError, match=r"9\.png can't be read"):
        reader(*words, "data.size=8").load()
