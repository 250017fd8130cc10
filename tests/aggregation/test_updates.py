"""Robust rules, attacks and compression."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fedsim.clients.sgd import LocalSgd
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedsim
from fedsim.aggregation.compression import Quantise, TopK
from fedsim.config.checking import load_config
from tests.support import loops
from tests.support.helpers import assert_same_model
from tests.support.secure import SITES, make_cluster
from tests.support.sites import Wire, configure


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ("median", "FedMedian"),
        ("trimmed_mean aggregate.share=0.3", "FedTrimmedAvg strategy.options.beta=0.3"),
        ("krum aggregate.share=0.3", "Krum strategy.options.num_malicious_nodes=2"),
        (
            "krum aggregate.keep=3",
            "MultiKrum strategy.options={num_malicious_nodes:1,num_nodes_to_select:3}",
        ),
    ],
)
def test_a_rule_equals_flowers_own(train, ours, stock):
    problem = loops.problem()
    found = train(*problem, f"rounds=3 aggregate={ours} runtime.nodes=2")
    assert_same_model(
        train(*problem, f"rounds=3 strategy=flower strategy.stock={stock}"), found, 1e-6
    )


def top_k(update):
    places = update.abs().topk(5).indices
    return torch.zeros_like(update).index_put((places,), update[places])


def scaled_sign(update):
    return update.sign() * update.abs().mean()


def three_bits(update):
    edges = torch.linspace(-1, 1, 9)[1:-1] * update.abs().max()
    middles = torch.bucketize(update, edges, right=True) - 3.5
    return middles * (middles @ update) / (middles @ middles)


@pytest.mark.parametrize(
    ("words", "compress", "size"),
    [
        ("top_k", top_k, 5 * (4 + 1)),
        ("top_k compression.feedback=false", top_k, 5 * (4 + 1)),
        ("quantise compression.bits=1", scaled_sign, 7 + 4),
        ("quantise compression.bits=3", three_bits, 3 * 7 + 4),
    ],
)
def test_compression_equals_a_plain_loop(train, words, compress, size):
    net, data = loops.problem()
    x, left = loops.vector(net), dict.fromkeys(data, 0)
    for _ in range(4):
        wanted = {k: loops.change(net, x, rows) + left[k] for k, rows in data.items()}
        sent = {k: compress(update) for k, update in wanted.items()}
        if "feedback=false" not in words:
            left = {k: wanted[k] - sent[k] for k in data}
        x = x + loops.weighted_mean(sent, data)
    run = train(net, data, f"rounds=4 compression={words}")
    loops.assert_ends_at(run, x)
    assert run.history["bytes_up"].tolist() == [7 * (size + 4)] * 4  # with each client's weight
    assert run.history["bytes_down"].tolist() == [7 * 51 * 4] * 4
    assert run.summary["bytes_sent"] == run.history["bytes_up"].sum()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 16), st.integers(-20, 20))
def test_compression_leaves_out_less_than_it_was_given(seed, size, bits, power):
    updates = np.float32(np.random.default_rng(seed).standard_t(1, (3, size)) * 10.0**power)
    updates[2] = 0
    for way in (Quantise(bits=bits, feedback=True), TopK(share=bits / 16, feedback=True)):
        whole = updates.astype(float)  # whose squares don't overflow
        left = whole - way.unpack(way.pack(updates), size)
        assert (np.linalg.norm(left[:2], axis=1) < np.linalg.norm(whole[:2], axis=1)).all()
        assert not left[2].any()


@pytest.mark.parametrize("attack", ["sign_flip", "label_flip"])
def test_an_attack_equals_a_plain_loop(train, attack):
    net, data = loops.problem()
    run = train(
        net, data, f"rounds=3 attack={attack} attack.share=0.3 attack.scale=2 runtime.nodes=3"
    )
    bad, x = set(run.clients.query("attacker")["client"]), loops.vector(net)
    assert len(bad) == 2
    if attack == "label_flip":
        data = {k: (inputs, 2 - y if k in bad else y) for k, (inputs, y) in data.items()}
    factors = dict.fromkeys(bad, -2 if attack == "sign_flip" else 2)
    for _ in range(3):
        sent = {k: factors.get(k, 1) * loops.change(net, x, rows) for k, rows in data.items()}
        x = x + loops.weighted_mean(sent, data)
    loops.assert_ends_at(run, x)


def test_clients_that_flip_their_labels_are_not_scored(train):
    net, data = loops.problem()
    run = train(net, data, "rounds=2 strategy=ditto attack=label_flip attack.share=0.3")
    honest = run.clients.query("not attacker")["client"]
    right = [run.module(k)(data[k][0]).argmax(1) == data[k][1] for k in honest]
    expected = torch.cat(right).double().mean().item()
    assert run.summary["metrics"]["train_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trimmed_mean strategy=fedbuff", "cuts none of a round's 3"),
        ("trimmed_mean participation=poisson participation.per_round=4", "cuts none"),
        ("krum aggregate.keep=7", "keeps all of a round's 7"),
    ],
)
def test_a_rule_that_would_be_a_mean_is_refused(train, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        train(*loops.problem(), f"rounds=1 aggregate={words}")


def test_noise_has_its_scale_and_leaves_buffers_alone(train):
    net = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 3))
    words = (
        "rounds=1 attack=noise attack.share=1 attack.scale=3 compression=top_k compression.share=1"
    )
    trained = train(net, loops.problem(1)[1], words).module()
    assert (loops.vector(trained) - loops.vector(net)).std() == pytest.approx(3, rel=0.05)
    assert trained[1].running_var.min() > 0.8


@pytest.mark.parametrize("attack", ["sign_flip attack.scale=300", "noise attack.scale=1e30"])
def test_a_ruined_baseline_gets_its_score_and_a_rule_saves_it(run, attack):
    words = (
        f"data=mixture data.components=1 data.clients=10 strategy=fedavg rounds=30 attack={attack}"
    )
    words += " data.test_fraction=0.3 data.rows=100"
    ruined, saved = (run(words, rule).summary for rule in ("", "aggregate=median"))
    assert "diverged under the attack" in " ".join(ruined["warnings"])
    assert ruined["metrics"]["test_mse"] > 0.9 * ruined["metrics"]["constant_test_mse"]
    calm = run(words, "attack.share=0").summary
    assert saved["metrics"]["test_mse"] < 1.3 * calm["metrics"]["test_mse"]


def test_without_attackers_a_rate_that_diverges_is_an_error(run):
    words = "data=mixture data.clients=10 strategy=fedavg strategy.lr=1e6 rounds=30"
    with pytest.raises(fedsim.RunError, match="diverged"):
        run(words, "attack=sign_flip attack.share=0")


@dataclass
class Summing(LocalSgd):
    clip: str = "auto"

    def train(self, request, cohort):
        changes, _ = self.trainer.sgd(request["parameters"], cohort, self)
        return fedsim.Reply({"update": changes.sum(0), "weight": len(cohort)})


def test_a_method_that_hides_its_updates_in_a_sum_is_told_so(run):
    with pytest.raises(fedsim.InputError, match=r"Reply\(updates="):
        run(f"strategy=fedavg strategy.client._target_={__name__}.Summing attack=sign_flip")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("aggregate=median privacy=gaussian", "only a noisy sum"),
        ("compression=top_k privacy=bisr", "only a noisy sum"),
        ("aggregate=krum runtime=flower runtime.secure=true", "secure sums hide"),
        ("compression=quantise runtime=flower runtime.secure=true", "secure sums hide"),
        ("attack=noise runtime=flower", "sites run no attacks"),
        ("attack.share=0.1", "Add attack= with one of"),
        ("attack=none attack.share=0.1", "no setting attack.share"),
        ("aggregate=trimmed_mean aggregate.share=0.5", "less than 0.5"),
        ("clock=simulated privacy=gaussian privacy.noise_source=entropy", "clients' sizes"),
    ],
)
def test_what_cannot_hold_is_refused(words, message):
    with pytest.raises(fedsim.InputError, match=message):
        load_config(f"data=mixture strategy=fedavg {words}".split())


def test_an_attackers_update_is_clipped_under_privacy(train):
    net, data = loops.problem()
    words = "rounds=1 privacy=gaussian privacy.noise_source=seed attack=noise attack.share=1"
    ends = [train(net, data, f"{words} attack.scale={scale}").module() for scale in (1, 1e6)]
    torch.testing.assert_close(*map(loops.vector, ends))


@pytest.mark.slow
def test_sites_send_compressed_updates_only_if_they_allow_rows(tmp_path, run, monkeypatch):
    cluster = make_cluster(tmp_path)
    Wire(cluster).plug_in(monkeypatch)
    words = (
        "data=csv data.client=clinic data.target=y data.features=[x,z] data.test_fraction=0 "
        "strategy=fedavg strategy.batch_size=null rounds=3 compression=top_k aggregate=median"
    )
    sites = f"runtime=flower runtime.cluster={cluster.folder} runtime.secure=false"
    for site in SITES:
        configure(cluster.bundle(site), secure=False, allow_rows=False)
    with pytest.raises(fedsim.InputError, match="allow_rows"):
        run(words, sites)
    for site in SITES:
        configure(cluster.bundle(site), allow_rows=True)
    Wire(cluster).plug_in(monkeypatch)
    assert_same_model(run(words, f"data.path={tmp_path / 'files'}"), run(words, sites), 1e-5)
