"""Partitioners of flwr-datasets. The suite's guard would fail any connection that they opened."""

import numpy as np
import pandas as pd
import pytest

from fedsim import InputError
from fedsim.base.settings import build
from fedsim.config.overrides import compose
from fedsim.data.dataset import partition_and_split
from fedsim.data.source import Source

pytest.importorskip("flwr_datasets")

ROWS = np.arange(240)
SOURCE = Source(x=ROWS[:, None] * 1.0, y=pd.Categorical(ROWS // 60), is_test=ROWS % 6 == 0)


def dealt(name, words, seed=0):
    tree = compose(["partition=flower", f"partition.partitioner={name}", *words.split()])
    source = Source(x=SOURCE.x, y=SOURCE.y.rename_categories(str), is_test=SOURCE.is_test)
    data, partition = (build(group, tree[group]) for group in ("data", "partition"))
    data.split = "rows"
    return partition_and_split(source, data, partition, seed)


def classes(dataset, part):
    order, offsets = dataset.rows[part]
    return [set(dataset.source.y[rows]) for rows in np.split(order, offsets[1:-1])]


@pytest.mark.parametrize(
    ("name", "words"),
    [("IidPartitioner", ""), ("DirichletPartitioner", "partition.options.alpha=1.0")],
)
def test_the_clients_follow_the_runs_seed(name, words):
    first, again, other = (
        dealt(name, f"partition.clients=4 {words}", seed).fingerprint() for seed in (0, 0, 1)
    )
    assert first == again != other


def test_rows_that_nobody_gets_are_left_out_with_a_warning():
    words = "partition.clients=2 partition.options.num_classes_per_partition=1"
    words += " partition.options.class_assignment_mode=deterministic"
    with pytest.warns(UserWarning):
        dataset = dealt("PathologicalPartitioner", words)
    assert classes(dataset, "train") == [{"0"}, {"1"}]
    assert "100 rows to nobody" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("Dirichlet_Partitioner", "", "Did you mean DirichletPartitioner"),
        ("DirichletPartitioner", "", "Add partition.options.alpha"),
        ("DirichletPartitioner", "partition.options.alpha=-1.0", "can't deal these rows"),
        ("IidPartitioner", "partition.options.alpha=1", "no setting partition.options.alpha"),
        ("IidPartitioner", "partition.options.seed=1", "Set partition.seed"),
        ("NaturalIdPartitioner", "partition.clients=3", "takes no partition.clients"),
        ("NaturalIdPartitioner", "partition.options.partition_by=who", "no column who"),
        ("VerticalEvenPartitioner", "", "deals columns"),
    ],
)
def test_refusals(name, words, message):
    with pytest.raises(InputError, match=message):
        dealt(name, words)
