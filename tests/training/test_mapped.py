"""Recurrent layers, attention and BatchNorm train as in the plain loop, with its dropout masks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.protocol.state import Cohort
from fedsim.training import vmap_rules
from fedsim.training.batched import BatchedLoop, DenseKernel
from fedsim.training.mapped import MappedKernel
from fedsim.training.plain import Feed, PlainLoop
from fedsim.training.settings import Hyperparameters
from fedsim.training.trial import choose_path, trial_batch
from tests.support.helpers import connected

SIZES = np.array([10, 10, 9, 9, 7, 5, 4, 1])  # last batches of every length, alone and in pairs


class Tokens(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4, padding_idx=0), nn.LazyLinear(3)
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.head(self.use(self.layer, self.embedding(x), x).flatten(1))


def last_states(layer, h, x):
    _, (hidden, cell) = layer(h.transpose(0, 1))
    return torch.cat([hidden[-1], cell[0]], 1)


def padded(layer, h, x):
    return layer(h, src_key_padding_mask=(x == 0) & (torch.arange(5) > 0))


def crossed(layer, h, x):
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    out, weights = layer(h, h[..., :2], h[..., 1:], attn_mask=mask)
    return torch.cat([out, weights], 2)


def by_function(layer, h, x):
    q, k, v = layer(h).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
    seen = (x > 6)[:, None, None]  # some rows see nothing
    causal = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    return causal + functional.scaled_dot_product_attention(q, k, v, seen, dropout_p=0.2)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 6, 0.2, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def states(layer, h, x):
    return layer(h)[0]


MODULES = {
    "lstm": lambda: Tokens(nn.LSTM(4, 3, 2, dropout=0.3, bidirectional=True), last_states),
    "bare_lstm": lambda: Tokens(nn.LSTM(4, 3, bias=False, batch_first=True), states),
    "gru": lambda: Tokens(nn.GRU(4, 3, 2, True, True, 0.3, bidirectional=True), states),
    "encoder": lambda: Tokens(encoder(), padded),
    "crossed": lambda: Tokens(
        nn.MultiheadAttention(4, 2, kdim=2, vdim=3, batch_first=True), crossed
    ),
    "function": lambda: Tokens(nn.Linear(4, 12), by_function),
    "channels": lambda: Tokens(nn.BatchNorm1d(5), lambda layer, h, x: layer(h).relu_()),
    "lone_rows": lambda: Tokens(nn.BatchNorm1d(20, 0.1), lambda norm, h, x: norm(h.flatten(1))),
    "mixing": lambda: Tokens(nn.Dropout1d(0.3), lambda drop, h, x: drop(h - h.mean(0) / len(h))),
    "stack": lambda: nn.Sequential(
        *(nn.BatchNorm1d(5), nn.Linear(5, 4), nn.BatchNorm1d(4, 0.1, 0.3)),
        *(nn.Tanh(), nn.Linear(4, 3)),
    ),
}


def module(name):
    return MODULES[name]()


def network_and_feed(folder, model):
    rng, rows = np.random.default_rng(0), SIZES.sum()
    x, y = rng.integers(9, size=(rows, 5)), np.arange(rows) % 3
    np.savez(folder / "rows.npz", x=x, y=y, client=np.arange(len(SIZES)).repeat(SIZES))
    data = f"data=npz data.path={folder}/rows.npz data.test_fraction=0 data.scale=none"
    network = connected(data, "strategy=fedavg", model).federation.model
    return network, Feed(network, SimpleNamespace(x=x, y=y), None)


def own(name):
    return f"model._target_={__name__}.module model.name={name}"


@pytest.mark.parametrize("name", [*MODULES, "model=lstm", "model=transformer"])
@pytest.mark.slow
def test_a_cohort_trains_as_in_the_plain_loop(tmp_path, monkeypatch, name):
    # Batches of four rows then go to torch's fused LSTM, and shorter ones don't.
    monkeypatch.setattr(vmap_rules, "FUSED_FROM", 4 * 3**2 / torch.get_num_threads())
    network, feed = network_and_feed(tmp_path, own(name) if name in MODULES else name)
    path, ids = choose_path(network), np.arange(len(SIZES))
    assert type(path.kernel) is (DenseKernel if name == "stack" else MappedKernel), path
    assert not path.keeps_rows_apart
    assert (choose_path(network, protects=True).kernel is None) == (name in MODULES)

    cohort = Cohort(ids, ids, SIZES.cumsum() - SIZES, SIZES, 0, 1, None)
    starts = network.tensor(network.initial).expand(len(ids), -1)
    loops = BatchedLoop(path.kernel, feed), PlainLoop(network, feed)
    simple = Hyperparameters.of(
        SimpleNamespace(lr=0.05, mu=0, epochs=1, batch_size=4, shuffle=True), 1, 1
    )
    for hyperparameters in (
        simple,
        replace(simple, lr=0.02, momentum=0.5, weight_decay=0.1, mu=1, steps=4),
    ):
        found, expected = (loop.sgd(starts, cohort, hyperparameters, None) for loop in loops)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    found, expected = (loop.gradients(starts, cohort, 4, 0) for loop in loops)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_an_id_outside_the_table_reaches_no_other_clients(tmp_path):
    network, _ = network_and_feed(tmp_path, own("bare_lstm"))
    batch, at = trial_batch(network, 2, 2), network.tensor(network.initial).repeat(2, 1)
    batch.x[0, 0, 0] = 9
    with pytest.raises(IndexError):
        MappedKernel(network).together(network.stack(at), batch)
