"""Partitions and splits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.config.checking import load_config
from fedsim.data import partition
from fedsim.data.dataset import TEST, TRAIN, VALIDATION, split
from fedsim.data.source import Source

QUICK = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def labelled(labels, **more):
    return Source(x=np.zeros((len(labels), 1)), y=pd.Categorical(labels.astype(str)), **more)


def data_settings(*words):
    return load_config(words).data


@QUICK
@given(st.integers(1, 40), st.integers(80, 300), st.integers(0, 1000))
def test_every_client_gets_a_training_row(clients, rows, seed):
    rng = np.random.default_rng(seed)
    source = labelled(rng.integers(5, size=rows + 20), is_test=np.arange(rows + 20) >= rows)
    for dealer in (
        partition.Iid(clients=clients, shuffle=True),
        partition.Dirichlet(clients=clients, alpha=0.01),
        partition.Shards(clients=clients, per_client=2),
    ):
        owners = dealer.assign(source, rng).codes
        assert set(owners[:rows]) == set(range(clients))
        assert owners.min() >= 0


def test_shards_give_few_classes_and_test_rows_to_match():
    labels = np.arange(1200) % 10
    source = labelled(labels, is_test=np.arange(1200) >= 1000)
    owners = (
        partition.Shards(clients=50, per_client=2).assign(source, np.random.default_rng(0)).codes
    )
    assert set(np.bincount(owners[:1000])) == {20}
    assert pd.Series(labels).groupby(owners).nunique().max() == 2


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_shares_have_the_dirichlet_variance(alpha):
    labels = np.arange(200_000) % 100
    owners = partition.Dirichlet(clients=10, alpha=alpha).owners(labels, np.random.default_rng(0))
    shares = pd.crosstab(owners, labels, normalize="columns").to_numpy()
    assert shares.var() == pytest.approx(0.09 / (10 * alpha + 1), rel=0.2)


def test_natural_needs_ids():
    with pytest.raises(fedsim.InputError, match="partition=iid"):
        partition.Natural().assign(labelled(np.arange(4)), np.random.default_rng(0))


@QUICK
@given(st.floats(0.05, 0.9), st.integers(0, 1000))
def test_a_split_of_rows_is_stratified_within_each_client(fraction, seed):
    rng = np.random.default_rng(seed)
    owners, labels = np.r_[8, rng.integers(8, size=400)], rng.integers(3, size=401)
    chosen = data_settings()
    chosen.test_fraction, chosen.split_seed = fraction, seed
    parts = split(labelled(labels), pd.Categorical(owners), chosen)
    held = pd.Series(parts == TEST).groupby([owners, labels])
    assert (held.sum() - fraction * held.size()).abs().max() < 1 + 1e-9
    assert set(owners[parts == TRAIN]) == set(range(9))


def test_the_split_has_its_own_seed(run):
    first, same, other = (
        run("strategy=pooled", seed).summary["metrics"]["test_mse"]
        for seed in ("seed=0", "seed=1", "data.split_seed=1")
    )
    assert first == same != other


def test_a_split_of_clients_keeps_them_whole():
    owners = np.arange(200) % 20
    chosen = data_settings("data.split=clients", "data.validation_fraction=0.25")
    by_client = pd.Series(split(labelled(owners), pd.Categorical(owners), chosen)).groupby(owners)
    assert by_client.nunique().max() == 1
    assert by_client.first().value_counts().to_dict() == {TRAIN: 12, VALIDATION: 4, TEST: 4}


def test_a_split_by_time_holds_out_the_latest_rows_and_keeps_ties_together():
    owners = np.array([0] * 10 + [1] * 5 + [2])
    time = np.array([9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 1, 2, 3, 4, 4, 7.0])
    parts = split(
        labelled(owners, time=time), pd.Categorical(owners), data_settings("data.split=last:t")
    )
    assert list(np.flatnonzero(parts == TEST)) == [0, 1]
