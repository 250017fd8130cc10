"""A client's own term of the loss, and a strategy's own choice of clients."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from fedsim.clients.sgd import FedAvgClient
from fedsim.strategies.sgd.fedavg import FedAvg
from torch.nn.functional import cosine_similarity

import fedsim
from tests.support import loops

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_examples_moon_equals_a_plain_loop(train, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    net, data = loops.problem()
    x = loops.vector(net)
    last = dict.fromkeys(data, x)
    for _ in range(3):
        changes = {}
        for name, rows in data.items():
            others = [loops.with_vector(net, each) for each in (x, last[name])]

            def loss(module, inputs, y, others=others):
                z = module.body(inputs)
                near, far = (torch.exp(2 * cosine_similarity(z, m.body(inputs))) for m in others)
                return loops.usual_loss(module, inputs, y) - (near / (near + far)).log().mean()

            changes[name] = loops.change(net, x, rows, loss)
            last[name] = x + changes[name]
        x = x + loops.weighted_mean(changes, data)
    assert (x - loops.fedavg(net, data, 3)).abs().max() > 1e-3
    loops.assert_ends_at(train(net, data, "rounds=3 strategy.client._target_=own_method.Moon"), x)


class FromSecondRound(FedAvgClient):
    def train(self, request, cohort):
        def term(module, batch, state):
            return batch.outputs.square().mean() if cohort.round > 1 else 0

        changes, _ = self.trainer.sgd(request["parameters"], cohort, self, term=term)
        return fedsim.Reply({"weight": cohort.sizes.sum()}, updates=changes, weights=cohort.sizes)


def test_a_term_may_be_a_plain_number(train):
    net, data = loops.problem(2)
    run = train(net, data, f"rounds=1 strategy.client._target_={__name__}.FromSecondRound")
    loops.assert_ends_at(run, loops.fedavg(net, data, 1))


@dataclass(kw_only=True)
class Largest(FedAvg):
    def choose_clients(self, state, candidates):
        return candidates[np.argsort(-self.federation.sizes[candidates])[:2]]


@dataclass(kw_only=True)
class Everyone(FedAvg):
    def choose_clients(self, state, candidates):
        return np.arange(self.federation.population)


def test_a_strategy_chooses_among_the_candidates(train):
    net, data = loops.problem()
    run = train(net, data, f"rounds=2 strategy._target_={__name__}.Largest")
    loops.assert_ends_at(run, loops.fedavg(net, {name: data[name] for name in "56"}, 2))
    assert run.history["clients"].tolist() == [2, 2]


@dataclass(kw_only=True)
class Reversing(FedAvg):
    def choose_clients(self, state, candidates):
        candidates[:] = candidates[::-1]
        return candidates[:3]


@dataclass(kw_only=True)
class AskingBackwards(FedAvg):
    def choose_clients(self, state, candidates):
        self.federation.ask(self.request(state), candidates[::-1])


def test_a_strategys_own_order_of_clients_mixes_nobody_up(train):
    net, data = loops.problem()
    run = train(net, data, f"rounds=2 runtime.nodes=3 strategy._target_={__name__}.Reversing")
    loops.assert_ends_at(run, loops.fedavg(net, {name: data[name] for name in "456"}, 2))
    with pytest.raises(fedsim.InputError, match="ascending order"):
        train(net, data, f"rounds=1 strategy._target_={__name__}.AskingBackwards")


def test_a_choice_stays_within_the_privacy_plan(run):
    private = "data=mixture rounds=2 participation.per_round=5 privacy=gaussian participation="
    assert run(f"{private}cyclic strategy._target_={__name__}.Largest").history["clients"][0] == 2
    with pytest.raises(fedsim.InputError, match="some of its candidates"):
        run(f"{private}cyclic strategy._target_={__name__}.Everyone")
    with pytest.raises(fedsim.InputError, match="can't choose its clients"):
        run(f"{private}poisson strategy._target_={__name__}.Largest")
