"""npz, LEAF, LIBSVM and torchvision's sets."""

import bz2
import gzip
import json
import struct
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from fedsim.base.errors import InputError
from fedsim.config.checking import load_config

X = np.arange(8.0).reshape(4, 2)
Y = np.array([10, 2, 2, 10])


@cache  # composing a config takes far longer than reading these files
def configured(kind, *words):
    return load_config([f"data={kind}", "data.path=.", *words]).data


def reader(kind, path, *words):
    return replace(configured(kind, *words), path=path)


@pytest.fixture
def npz(tmp_path):
    def save(name="a.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


def test_npz_with_mapped_keys(npz):
    path = npz(X=X, label=Y[:, None], writer=[10, 9, 9, 10], is_test=[0, 0, 1, 0])
    source = reader("npz", path, "data.keys.y=label", "data.keys.client=writer").load()
    np.testing.assert_array_equal(source.x, X)
    assert (list(source.y.categories), list(source.y.codes)) == (["2", "10"], [1, 0, 0, 1])
    assert (list(source.client.categories), list(source.client.codes)) == (
        ["9", "10"],
        [1, 0, 0, 1],
    )
    assert source.is_test.tolist() == [False, False, True, False]


def test_npz_in_parts(npz):
    path = npz(x_train=X[:3], y_train=[0.5, 1, 2], x_test=X[3:], y_test=[3.0])
    source = reader("npz", path).load()
    np.testing.assert_array_equal(source.x, X)
    assert (source.y.tolist(), source.client) == ([0.5, 1, 2, 3], None)
    assert source.is_test.tolist() == [False, False, False, True]


def test_task_overrides_the_label_type(npz):
    assert reader("npz", npz(x=X, y=Y), "data.task=regression").load().y.tolist() == [10, 2, 2, 10]
    floats = npz(x=X, y=Y.astype(float))
    assert "data.task=classification" in reader("npz", floats).load().warnings[0]
    assert list(reader("npz", floats, "data.task=classification").load().y) == [
        "10",
        "2",
        "2",
        "10",
    ]


@pytest.mark.parametrize(
    ("stored", "spot", "option", "shape", "moved"),
    [
        ((5, 6), (2, 3), "null", (1, 5, 6), (0, 2, 3)),
        ((5, 6, 3), (2, 3, 1), "null", (3, 5, 6), (1, 2, 3)),
        ((5, 6, 3), (2, 3, 1), "[3,5,6]", (3, 5, 6), (1, 2, 3)),
        ((3, 5, 6), (1, 2, 3), "null", (3, 5, 6), (1, 2, 3)),
        ((30,), (15,), "null", (30,), (15,)),
        ((30,), (15,), "[1,5,6]", (1, 5, 6), (0, 2, 3)),
        ((90,), (46,), "[5,6,3]", (3, 5, 6), (1, 2, 3)),
    ],
)
def test_images_become_channels_first(npz, stored, spot, option, shape, moved):
    pixels = np.zeros((4, *stored), dtype=np.uint8)
    pixels[0][spot] = 255
    x = reader("npz", npz(x=pixels, y=Y), f"data.shape={option}").load().x
    assert (x.shape, x.dtype, x[0][moved], x.sum()) == ((4, *shape), np.float32, 1, 1)


def test_client_file_forms(npz, tmp_path):
    ids = ["007", "7", "NA", "7"]
    np.save(tmp_path / "ids.npy", ids)
    (tmp_path / "ids.txt").write_text("\n".join(ids) + "\n")
    for file in [npz("ids.npz", client=ids), tmp_path / "ids.npy", tmp_path / "ids.txt"]:
        assert list(reader("npz", npz(x=X, y=Y), f"data.client_file='{file}'").load().client) == ids


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": np.array([{}] * 4)}, [], "array x holds Python objects"),
        ({"x": np.where(X == 5, np.inf, X)}, [], "array x, row 2 "),
        ({"y": [1, np.nan, 2, 3]}, [], "array y, row 1 "),
        ({"y": Y[:3]}, [], "array y must have one .* each of 4 rows"),
        ({"client": ["a", " ", "b", "c"]}, [], "array client, row 1 .*empty"),
        ({"is_test": [0, 1, 2, 0]}, [], "is_test has the values 0, 1, 2"),
        ({"writer": Y}, ["data.keys.client=writter"], "no array writter.*Did you mean writer"),
        ({}, ["data.keys.clint=a"], r"Did you mean data\.keys\.client"),
        ({}, ["data.shape=[3]"], "has 3 values, but a row .* has 2"),
        ({}, ["data.split=last:t"], "needs a table"),
    ],
)
def test_npz_refusals(npz, arrays, options, message):
    with pytest.raises(InputError, match=message):
        reader("npz", npz(**{"x": X, "y": Y} | arrays), *options).load()


def test_npz_new_rows(npz):
    trained = reader("npz", npz(data=X, y=Y), "data.keys.x=data", "data.keys.client=writer")
    named = trained.read_new(npz("new.npz", data=X[:2], writer=["b", "a"]), {})
    plain = trained.read_new(npz("new.npz", x=X[:2]), {})
    assert named.x.tolist() == plain.x.tolist() == [[0, 1], [2, 3]]
    assert (list(named.client), plain.client) == (["b", "a"], None)
    assert np.isnan(plain.y).tolist() == [True, True]


def leaf(path, extra=None, **users):
    content = json.dumps({"users": list(users), "user_data": users} | (extra or {})).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def test_leaf_folder(tmp_path):
    leaf(tmp_path / "train/a.json.gz", u10={"x": [[1, 2]], "y": [1]}, none={"x": [], "y": []})
    leaf(tmp_path / "train/b.json", u2={"x": [[3, 4]], "y": [0]})
    leaf(tmp_path / "test/a.json", u10={"x": [[5, 6]], "y": [0]})
    trained = reader("leaf", tmp_path, "data.shape=[1,1,2]")
    source = trained.load()
    assert source.x.tolist() == [[[[1, 2]]], [[[3, 4]]], [[[5, 6]]]]
    assert (list(source.y), source.is_test.tolist()) == (["1", "0", "0"], [False, False, True])
    assert (list(source.client.categories), list(source.client.codes)) == (["u2", "u10"], [1, 0, 1])
    new = trained.read_new(leaf(tmp_path / "new.json", u2={"x": [[7, 8]]}), {})
    assert (new.x.tolist(), list(new.client), np.isnan(new.y[0])) == ([[[[7, 8]]]], ["u2"], True)


@pytest.mark.parametrize(
    ("user", "extra", "message"),
    [
        ({"x": [[1, 2], [3]], "y": [0, 1]}, {}, "user a, row 1 .*as many as"),
        ({"x": [[1], [None]], "y": [0, 1]}, {}, "user a, row 1 .*missing"),
        ({"x": [[1], [2]], "y": [0, None]}, {}, "user a, row 1 .*label is null"),
        ({"x": [[1], [2]], "y": [0]}, {}, "each of 2 rows"),
        ({"x": [[1]], "y": [0]}, {"num_samples": [2]}, "num_samples"),
        ({"x": [[1]], "y": [0]}, {"users": ["b"]}, "different users"),
        ({}, {"user_data": None}, "not LEAF"),
    ],
)
def test_leaf_refusals(tmp_path, user, extra, message):
    with pytest.raises(InputError, match=message):
        reader("leaf", leaf(tmp_path / "a.json", extra, a=user)).load()


@pytest.mark.slow
def test_femnist_is_equal_from_npz_and_leaf(real_data):
    packed = reader("npz", real_data / "femnist/femnist.npz", "data.keys.client=writer").load()
    plain = reader("leaf", real_data / "femnist", "data.shape=[1,28,28]").load()
    a, b = (np.lexsort([source.is_test, source.client.codes]) for source in (packed, plain))
    assert packed.x.shape == (16393, 1, 28, 28) and len(packed.client.categories) == 105
    np.testing.assert_array_equal(packed.x[a], plain.x[b], strict=True)
    np.testing.assert_array_equal(packed.is_test[a], plain.is_test[b])
    assert packed.y[a].equals(plain.y[b]) and packed.client[a].equals(plain.client[b])


def test_libsvm(tmp_path):
    (tmp_path / "a.bz2").write_bytes(bz2.compress(b"+1 1:0.5 3:-2 # note\r\n\n-1.0 qid:4 2:1e2\n"))
    (tmp_path / "a.t").write_text("1 4:7\n")
    trained = reader("libsvm", tmp_path / "a.bz2", f"data.test_path='{tmp_path / 'a.t'}'")
    source = trained.load()
    assert source.x.tolist() == [[0.5, 0, -2, 0], [0, 100, 0, 0], [0, 0, 0, 7]]
    assert (list(source.y), source.is_test.tolist()) == (["1", "-1", "1"], [False, False, True])
    (tmp_path / "new").write_text("2:3\n0\n")
    assert trained.read_new(tmp_path / "new", {}).x.tolist() == [[0, 3, 0, 0], [0, 0, 0, 0]]
    (tmp_path / "new").write_text("5:3\n")
    with pytest.raises(InputError, match="line 1: the model has no feature 5"):
        trained.read_new(tmp_path / "new", {})


def test_libsvm_counting_from_zero(tmp_path):
    (tmp_path / "a").write_text("0.5 0:1\n2 1:3\n")
    source = reader("libsvm", tmp_path / "a").load()
    assert (source.x.tolist(), source.y.tolist()) == ([[1, 0], [0, 3]], [0.5, 2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 1:nan", "line 2, field 2"),
        ("1 1:2 3", "line 2, field 3"),
        ("1:2 3:4", "line 2, field 1: '1:2' is not a label"),
        ("1 2:1 2:1", "line 2: feature 2 is given twice"),
        ("1 9999999999:1", "cells, and the limit is"),
    ],
)
def test_libsvm_refusals(tmp_path, line, message):
    (tmp_path / "a").write_text(f"0 1:1\n{line}\n")
    with pytest.raises(InputError, match=message):
        reader("libsvm", tmp_path / "a").load()


@pytest.mark.parametrize(
    ("kind", "folder", "mean", "deviation"),
    [("mnist", "MNIST", 0.1307, 0.3081), ("fashion_mnist", "FashionMNIST", 0.286, 0.353)],
)
def test_image_set(tmp_path, npz, kind, folder, mean, deviation):
    raw = tmp_path / folder / "raw"
    raw.mkdir(parents=True)
    for part, labels in {"train": [3, 1], "t10k": [1]}.items():
        images = struct.pack(">4i", 2051, len(labels), 28, 28) + b"\xff" * 784 * len(labels)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        header = struct.pack(">2i", 2049, len(labels))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(header + bytes(labels))
    writers = npz(train_writer=[12, 3], test_writer=[40])
    trained = reader(kind, tmp_path, f"data.client_file='{writers}'")
    source = trained.load()
    assert (source.x.shape, source.x.dtype, trained.scale) == ((3, 1, 28, 28), np.float32, "none")
    np.testing.assert_allclose(source.x, (1 - mean) / deviation, rtol=1e-6)
    assert (list(source.y), list(source.client)) == (["3", "1", "1"], ["12", "3", "40"])
    assert source.is_test.tolist() == [False, False, True]
    for white in [np.full((1, 28, 28), 255), np.ones((1, 784))]:
        np.testing.assert_allclose(trained.read_new(npz(x=white), {}).x, source.x[:1], rtol=1e-6)
    with pytest.raises(InputError, match="floats from 0 to 1"):
        trained.read_new(npz(x=source.x), {})


@pytest.mark.parametrize("kind", ["mnist", "fashion_mnist", "cifar10"])
def test_absent_image_set_gives_the_command(tmp_path, kind):
    with pytest.raises(InputError, match=r"add data\.download=true"):
        reader(kind, tmp_path).load()


def test_cifar10_is_downloaded_on_request(tmp_path, monkeypatch):
    requests = []

    def cifar10(root, train, download):
        requests.append((root, train, download))
        red = np.zeros((1, 32, 32, 3), dtype=np.uint8) + np.array([255, 0, 0], dtype=np.uint8)
        return SimpleNamespace(data=red, targets=[int(train)])

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar10)
    x = reader("cifar10", tmp_path, "data.download=true").load().x
    assert requests == [(str(tmp_path), True, True), (str(tmp_path), False, True)]
    assert x.shape == (2, 3, 32, 32)
    np.testing.assert_allclose(x[0, :, 5, 7], [2.0591, -1.9803, -1.7068], atol=1e-4)


PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 4), dtype=np.uint8)


def test_npz_parts_must_both_be_bytes_or_neither(npz):
    path = npz(x_train=PIXELS[:4], y_train=Y, x_test=PIXELS[:4].astype(np.int64), y_test=Y)
    with pytest.raises(InputError, match="only uint8 is divided by 255"):
        reader("npz", path).load()


def test_pixels_to_predict_that_are_not_bytes_get_a_warning(npz, run, capsys):
    path = npz(x=PIXELS, y=np.arange(40) % 2, client=np.arange(40) // 20)
    fitted = run(f"data=npz data.path={path} strategy=fedavg rounds=1")
    for kind, is_warned in [(np.uint8, False), (np.int64, True)]:
        capsys.readouterr()
        fitted.predict(file=npz("new.npz", x=PIXELS.astype(kind)))
        assert ("far larger" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize("names", ["Train Test", "training testing", "seg_train val"])
def test_the_folders_of_the_parts_may_be_spelled_otherwise(tmp_path, names):
    from PIL import Image

    user = {
        "users": ["a"],
        "num_samples": [4],
        "user_data": {"a": {"x": X.tolist(), "y": [0, 1] * 2}},
    }
    for part in names.split():
        for label in ("cat", "dog"):
            (folder := tmp_path / "images" / part / label).mkdir(parents=True)
            Image.fromarray(PIXELS[0]).save(folder / "0.png")
        (folder := tmp_path / "leaf" / part).mkdir(parents=True)
        (folder / "all.json").write_text(json.dumps(user))
    images = reader("image_folder", tmp_path / "images").load()
    assert list(images.y) == ["cat", "dog"] * 2 and list(images.is_test) == [0, 0, 1, 1]
    assert list(reader("leaf", tmp_path / "leaf").load().is_test) == [0] * 4 + [1] * 4
