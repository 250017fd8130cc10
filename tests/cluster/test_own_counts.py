"""A site refuses a small count from any phase of a user's method, though no rule names it."""

from dataclasses import dataclass

import numpy as np
import pytest
from fedsim.clients.sgd import LocalSgd

import fedsim
from fedsim.method.declaration import Declaration
from tests.support.secure import SITES, make_cluster
from tests.support.sites import Wire, configure

pytestmark = pytest.mark.slow

CONFIG = f"""
name: census
_target_: {__name__}.Census
client:
  _target_: {__name__}.Counting
shape: whole
rows: 1
"""
SHAPES = {
    "whole": lambda count, clients: fedsim.Reply({"oldest": count}),
    "float": lambda count, clients: fedsim.Reply({"oldest": float(count)}),
    "beside_a_mean": lambda count, clients: fedsim.Reply({"oldest": np.float32([0.37, count])}),
    "terms": lambda count, clients: fedsim.Reply(terms={"oldest": np.eye(clients)[0] * count}),
    "rows": lambda count, clients: fedsim.Reply(rows={"oldest": np.full(clients, count)}),
    "weight": lambda count, clients: fedsim.Reply({"weight": count}),
    "shortened": lambda count, clients: fedsim.Reply({"weight": clients, "shortened": count}),
    "update": lambda count, clients: fedsim.Reply({"update": count}),
}


@dataclass
class Census(fedsim.Strategy):
    def update(self, state, reply):
        return {"parameters": state["parameters"] - reply["update"] / reply["weight"]}

    def report(self, state):
        oldest = self.federation.ask(fedsim.Request("headcount"))["oldest"]
        return fedsim.Report({"oldest": float(np.ravel(oldest)[-1])})


@dataclass
class Counting(fedsim.Client):
    shape: str
    rows: int

    def train(self, request, cohort):
        """Signs are small whole numbers, and so is the number of clients."""
        signs = np.ones((len(cohort), self.site.model.size), np.int8)
        return fedsim.Reply({"weight": len(cohort)}, updates=signs)

    def headcount(self, request, cohort):
        x = self.site.train.of(cohort.index).x[:, 0]
        return SHAPES[self.shape](int(np.sum(x >= np.sort(x)[-self.rows])), len(cohort))


class Declaring(Counting):
    declaration = Declaration(not_counts=("oldest",))


class Slipping(Counting):
    def fit(self, parameters, config):
        return [], 1, {"names": "", "oldest": 1}


class Adding(LocalSgd):
    def train(self, request, cohort):
        return super().train(request, cohort)


class Scoring(LocalSgd):
    def score(self, request, cohort):
        reply = super().score(request, cohort)
        return fedsim.Reply(reply.sums | {"worst": 1}, reply.rows)


@pytest.fixture(params=[False, True], ids=["plain", "secure"])
def sites(request, tmp_path, run, monkeypatch):
    """Three sites, of which the first has one client, and the others four."""
    secure, cluster = request.param, make_cluster(tmp_path, modules=[__name__], allow_rows=True)
    table = tmp_path / "files/a.csv"
    for number in (1, 2, 3):
        table.write_text(table.read_text().replace(f"\na{number},", "\na0,"))
    for site in () if secure else SITES:
        configure(cluster.bundle(site), secure=False)
    (tmp_path / "conf/strategy").mkdir(parents=True)
    (tmp_path / "conf/strategy/census.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    wire = Wire(cluster)
    wire.plug_in(monkeypatch)
    words = (
        f"data=csv data.client=clinic data.target=y data.features=[x,z,ward] rounds=1 "
        f"runtime=flower runtime.cluster={cluster.folder} runtime.secure={secure}"
    )
    wire.run, wire.secure = lambda more: run(words, more), secure
    return wire


def client(name):
    return f"strategy.client._target_={__name__}.{name}"


def test_a_count_of_one_is_refused_in_any_shape(sites):
    for shape in ["whole"] if sites.secure else SHAPES:
        name = shape if shape in ("weight", "shortened", "update") else "oldest"
        with pytest.raises(fedsim.InputError, match=f"'headcount', '{name}' may be a count of"):
            sites.run(f"strategy=census strategy.shape={shape}")


def test_a_count_leaves_from_min_cell_on_or_if_it_is_declared_to_count_no_rows(sites):
    with pytest.raises(fedsim.InputError, match="fewer than 5 rows"):
        sites.run("strategy=census strategy.rows=4")
    assert sites.run("strategy=census strategy.rows=5").summary["result"]["oldest"] == 15
    assert sites.run(f"strategy=census {client('Declaring')}").summary["result"]["oldest"] == 3


def test_a_subclass_of_a_built_in_client_is_refused_only_for_what_it_adds(sites):
    assert sites.run(f"strategy=fedavg {client('Adding')}").summary["rounds"] == 1
    with pytest.raises(fedsim.InputError, match="'score', 'worst' may be a count"):
        sites.run(f"strategy=fedavg {client('Scoring')}")


def test_a_client_cannot_go_round_the_door(sites):
    with pytest.raises(fedsim.InputError, match="leave `fit` as it is"):
        sites.run(f"strategy=census {client('Slipping')}")
