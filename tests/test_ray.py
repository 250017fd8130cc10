"""Real Ray processes, on loopback."""

import re

import numpy as np
import pytest
from helpers import assert_same_model, traced_connections
from safetensors.numpy import load_file

import fedsim
from fedsim import loop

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
            CLIP21,
            "strategy=fedavgm privacy=bisr model=mlp",
        ],
    )
    def test_it_gives_the_local_result(self, run, two_machines, method):
        assert_same_model(run(SMALL, method), run(SMALL, method, two_machines), 1e-5)

    def test_a_killed_actor_is_replaced(self, run, two_machines, monkeypatch, capsys):
        expected, one_round, places = run(SMALL, CLIP21), loop.Loop._round, []

        def fatal(self, number):
            if number == 3:
                self._save()
            if number == 6 and not places:
                actors = self.federation.channel.grid._nodes
                where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
                places.extend(ray.get([actor.__ray_call__.remote(where) for actor in actors]))
                ray.kill(actors[1])
            return one_round(self, number)

        monkeypatch.setattr(loop.Loop, "_round", fatal)
        result = run(SMALL, CLIP21, two_machines)
        assert len(set(places)) == 2
        assert "A Ray actor died" in capsys.readouterr().err
        assert list(result.history["round"]) == list(range(1, 9))
        assert_same_model(expected, result, 1e-6)
        saved = load_file(result.folder / "checkpoint/state.safetensors")
        np.testing.assert_allclose(saved["clients/g"].mean(axis=0), saved["server/g"], atol=1e-7)

    def test_more_than_the_cluster_has_is_refused(self, run, two_machines):
        with pytest.raises(fedsim.InputError, match=r"runtime\.gpus"):
            run(SMALL, two_machines, "runtime.gpus=64")


def test_a_cluster_of_our_own_stays_on_loopback_and_leaves_nothing(tmp_path):
    reached = traced_connections([*SMALL.split(), "runtime=ray"], tmp_path)
    assert reached
    assert all(re.match(r"(::ffff:)?127\.|::1$", host) for host, _ in reached)
