from dataclasses import replace

import numpy as np
import pytest

from fedsim.config.checking import load_config
from fedsim.data import dataset as split
from fedsim.data import statistics, threads
from fedsim.data.dataset import partition_and_split
from fedsim.data.rows import Rows


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("clients", [[], [1], [1, 2, 3], [0, 3], [3, 0, 0]])
def test_clients_get_a_copy_of_their_own_rows(order, clients):
    x, owners = np.arange(12.0).reshape(6, 2).copy(order), np.array([0, 0, 2, 3, 3, 3])
    rows = Rows(x, -x[:, 0], np.array([0, 2, 2, 3, 6]), extra={"time": x[:, 1]})
    theirs = rows.of(np.array(clients, int))
    expected = [row for client in clients for row in x[owners == client].tolist()]
    assert theirs.x.tolist() == expected
    assert np.column_stack([-theirs.y, theirs.extra["time"]]).tolist() == expected
    assert not np.shares_memory(theirs.x, x)


def test_many_short_rows_are_described_in_blocks(monkeypatch):
    monkeypatch.setattr(threads, "MANY_ROWS", 10)
    monkeypatch.setattr(statistics, "CACHED", 21)
    x = np.random.default_rng(0).normal(100, 2, (50, 3))
    found = statistics._moments(x)
    expected = {"mean": x.mean(0), "variance": x.var(0), "low": x.min(0), "high": x.max(0)}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-12)


@pytest.mark.parametrize("stratified", [False, True])
def test_a_split_is_the_same_in_blocks_and_threads(monkeypatch, stratified):
    rng = np.random.default_rng(0)
    owners = rng.choice([0, 1, 2, 6, 7, 8, 9], 200)  # a whole block has no rows
    classes = rng.integers(3, size=200, dtype=np.int8) if stratified else None
    keys = rng.integers(2**63, size=10, dtype=np.uint64)
    whole = split._random_rows(owners, classes, 0.3, keys)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(threads, "MANY_ROWS", 10)
    monkeypatch.setattr(split, "CLIENTS_AT_ONCE", 3)
    assert np.array_equal(split._random_rows(owners, classes, 0.3, keys), whole)
    assert np.all(np.abs(np.bincount(owners, whole) - 0.3 * np.bincount(owners)) < 1)


@pytest.mark.parametrize(("word", "spared"), [("seed=0", True), ("data.test_fraction=0.5", False)])
def test_only_a_disposable_source_is_handed_over_without_a_copy(word, spared):
    config = load_config(["data=mixture", "data.clients=3", word])
    source = config.data.load()
    found = []
    for each in (replace(source, disposable=False), source):
        dataset = partition_and_split(each, config.data, config.partition, seed=0)
        found.append(next(dataset.by_node([0, 3]))[1]["train"].x)
    assert np.array_equal(*found)
    assert [np.shares_memory(x, source.x) for x in found] == [False, spared]
