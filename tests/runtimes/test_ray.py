"""Real Ray processes, on loopback."""

import os
import re

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import fedsim
from fedsim.runtimes.actors import cpus_each
from tests.support.helpers import alive, assert_same_model, traced_connections, wait_for
from tests.support.rounds import (
    before_each_round,
    checkpoint_until,
)

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

SMALL = "data=mixture data.clients=12 data.rows=10 rounds=8 evaluate_every=4"
CLIP21 = "strategy=clip21_sgd2m participation=uniform participation.per_round=6"


@pytest.fixture(scope="class")
def two_machines(tmp_path_factory):
    from ray.cluster_utils import Cluster

    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        cluster = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
        )
        cluster.add_node(num_cpus=1)
    yield f"runtime=ray runtime.address={cluster.address}"
    cluster.shutdown()


class TestOnACluster:
    @pytest.mark.parametrize(
        "method",
        [
            "strategy.components=2",
            "strategy=qagg",
            "strategy=fedavg",  # Clip21 is in the next test
            "strategy=fedavgm privacy=bisr model=mlp",
        ],
    )
    def test_it_gives_the_local_result(self, run, two_machines, method):
        assert_same_model(run(SMALL, method), run(SMALL, method, two_machines), 1e-5)

    @pytest.mark.parametrize(
        "method",
        [
            "strategy=mixed data.formula=lifeExp~year+(year|country)",
            "strategy=cox data.formula=Surv(lifeExp,continent)~log(pop) data.positive=[Asia] "
            "data.client=year",
        ],
        ids=["mixed", "cox"],
    )
    def test_it_gives_the_local_statistics(self, run, two_machines, method):
        assert_same_model(run(method), run(method, two_machines), 1e-6)

    def test_a_killed_actor_is_replaced(self, run, two_machines, monkeypatch, capsys):
        expected, rounds, places, processes = run(SMALL, CLIP21), [], [], set()

        def fatal(strategy, number):
            rounds.append(number)
            actors = strategy.federation.channel.grid._nodes
            pids = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors])
            processes.update(map(psutil.Process, pids))
            if number == 6 and not places:
                where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
                places.extend(ray.get([actor.__ray_call__.remote(where) for actor in actors]))
                doomed = psutil.Process(pids[1])
                ray.kill(actors[1])  # returns at once, and the actor might still answer a round
                wait_for(lambda: not alive(doomed))

        checkpoint_until(monkeypatch, 2)
        before_each_round(monkeypatch, fatal)
        result = run(SMALL, CLIP21, two_machines)
        assert rounds == [*range(1, 7), *range(3, 9)]
        assert len(set(places)) == 2
        assert "A Ray actor died" in capsys.readouterr().err
        assert list(result.history["round"]) == list(range(1, 9))
        assert_same_model(expected, result, 1e-6)
        saved = load_file(result.folder / "checkpoint/state.safetensors")
        np.testing.assert_allclose(saved["clients/g"].mean(axis=0), saved["server/g"], atol=1e-7)
        assert len(processes) == 4
        wait_for(lambda: not any(map(alive, processes)), seconds=30)

    def test_more_than_the_cluster_has_is_refused(self, run, two_machines):
        with pytest.raises(fedsim.InputError, match=r"runtime\.gpus"):
            run(SMALL, two_machines, "runtime.gpus=64")


@pytest.mark.parametrize(
    ("sizes", "count", "share"),
    [([8, 8], 3, 4), ([8, 8], 2, 8), ([16, 2], 2, 8), ([1, 1], 3, 0.5), ([1, 0], 10, 0.1)],
)
def test_the_default_share_is_the_largest_that_can_be_placed(sizes, count, share):
    assert cpus_each([{"CPU": size} for size in sizes], count, None, 0) == share


@pytest.mark.parametrize(("count", "cpus"), [(3, 5), (1, 9), (161, None), (1, 0.05)])
def test_a_share_that_cannot_be_placed_is_refused(count, cpus):
    with pytest.raises(fedsim.InputError, match=r"runtime\.cpus"):
        cpus_each([{"CPU": 8}, {"CPU": 8}], count, cpus, 0)


HOME_CLIENT = """
import pathlib
from fedsim.clients.sgd import FedAvgClient

class Client(FedAvgClient):
    def train(self, request, cohort):
        (pathlib.Path.home() / "seen").touch()
        return super().train(request, cohort)
"""


def test_a_cluster_of_our_own_stays_on_loopback_and_leaves_nothing(tmp_path):
    (tmp_path / "homely.py").write_text(HOME_CLIENT)
    method = ["strategy=fedavg", "strategy.client._target_=homely.Client"]
    reached = traced_connections([*SMALL.split(), *method, "runtime=ray"], tmp_path)
    assert (tmp_path / "seen").exists()  # the nodes have the user's home
    assert reached
    assert all(re.match(r"(::ffff:)?127\.|::1$", host) for host, _ in reached)
