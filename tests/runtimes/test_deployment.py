"""Real Flower processes: four hospitals in network namespaces, and a throw-away cluster."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest

import fedsim
from fedsim.cluster.flower import login_keys
from tests.support.helpers import (
    COMMAND,
    alive,
    assert_same_model,
    connected,
    tensors,
    traced_connections,
    wait_for,
)
from tests.support.hosts import SERVER, Hosts
from tests.support.sites import assert_g_is_the_mean, configure, founded, ledger

pytestmark = pytest.mark.slow

TABLE = "data=csv data.features=[age,sex,cp] data.categorical=[cp] evaluate_every=0"
DISEASE = f"{TABLE} data.target=num data.positive=[1,2,3,4]"
PULSE = f"{TABLE} data.target=thalach"
CLIP21 = f"{DISEASE} strategy=clip21_sgd2m rounds=40"  # so that a fault finds it under way


class Hospitals(Hosts):
    def __init__(self, folder, table):
        self.sites, self.nodes = sorted(set(table["hospital"])), {}
        super().__init__(folder, ["server", *self.sites, "ana"])
        self.cluster = founded(folder, f"{SERVER}:8443", self.sites)
        (folder / "pooled").mkdir()
        for site in self.sites:
            rows = table[table["hospital"] == site].drop(columns="hospital")
            rows.to_csv(folder / site / "patients.csv", index=False)
            rows.to_csv(folder / "pooled" / f"{site}.csv", index=False)
            configure(folder / site, data={"path": "patients.csv"}, allow_rows=True, min_cell=None)
        self.bundles = [folder / site for site in self.sites]

    def start_server(self):
        self.server = self.start("server", *COMMAND, "cluster", "server", self.cluster.server)
        wait_for((self.cluster.server / "nginx.pid").exists)

    def start_node(self, site):
        self.nodes[site] = self.start(site, *COMMAND, "cluster", "node", self.folder / site)

    def submit(self, out, *texts):
        words = f"{' '.join(texts)} runtime=flower runtime.cluster={self.cluster.folder} out={out}"
        return self.fedsim("run", *words.split(), "runtime.secure=false")

    def fedsim(self, *words, host="ana"):
        return self.start(host, *COMMAND, *words, stderr=subprocess.PIPE, text=True)

    def simulate(self, run, *texts):
        return run(*texts, f"data.path={self.folder}/pooled")

    def kill(self, process):
        """All that it started must end without it."""
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        wait_for(lambda: not any(map(alive, children)))


def ended(process, status=0):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == status, errors
    return errors


def after_round_one(out):
    wait_for(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size)


@pytest.fixture(scope="class")
def hospitals(real_data, tmp_path_factory):
    table = pd.read_csv(real_data / "heart_disease/heart_disease.csv", dtype=str)
    hospitals = Hospitals(tmp_path_factory.mktemp("hospitals"), table)
    hospitals.start_server()
    for site in hospitals.sites:
        hospitals.start_node(site)
    yield hospitals
    assert not hospitals.stop()


@pytest.mark.xdist_group("hospitals")
class TestHospitals:
    @pytest.mark.parametrize(
        "method",
        [
            f"{PULSE} strategy.components=2 strategy.starts=4 rounds=3",
            f"{DISEASE} strategy=fedavg model=mlp rounds=2",
        ],
        ids=["fedem", "fedavg"],
    )
    def test_they_get_the_simulated_result(self, hospitals, run, tmp_path, method):
        running = hospitals.submit(tmp_path / "out", method)
        expected = hospitals.simulate(run, method)
        ended(running)
        result = fedsim.load(tmp_path / "out")
        assert_same_model(expected, result, 1e-5)
        pd.testing.assert_frame_equal(expected.clients, result.clients, rtol=1e-4, atol=1e-6)

    def test_a_key_that_is_not_registered_is_refused(self, hospitals, tmp_path):
        site = hospitals.sites[0]
        shutil.copytree(hospitals.folder / site, tmp_path / "stranger")
        (tmp_path / "stranger/node.key").write_bytes(login_keys()[0])
        node = hospitals.fedsim("cluster", "node", tmp_path / "stranger", "--patience=0", host=site)
        assert "does not let this node in" in ended(node, status=1)

    def test_only_the_gateway_can_be_reached(self, hospitals):
        script = f"import socket; print(socket.socket().connect_ex(({SERVER!r}, 9091)))"
        asking = hospitals.start("ana", sys.executable, "-c", script, stdout=subprocess.PIPE)
        assert int(asking.communicate()[0]) == errno.ECONNREFUSED

    def test_a_node_loses_power_in_a_round_and_rejoins(self, hospitals, run, tmp_path):
        out, site = tmp_path / "out", hospitals.sites[1]
        running = hospitals.submit(out, CLIP21)
        after_round_one(out)
        hospitals.nodes[site].send_signal(signal.SIGSTOP)
        time.sleep(1)
        hospitals.kill(hospitals.nodes[site])  # so that it can't give up its place
        assert running.poll() is None
        hospitals.start_node(site)
        expected = hospitals.simulate(run, CLIP21)
        ended(running)
        assert_same_model(expected, fedsim.load(out), 1e-6)
        assert_g_is_the_mean(out, hospitals.bundles)

    def test_a_reply_comes_after_the_deadline(self, hospitals, tmp_path):
        out, node = tmp_path / "out", hospitals.nodes[hospitals.sites[2]]
        running = hospitals.submit(out, CLIP21, "runtime.min_nodes=3 runtime.deadline=12")
        after_round_one(out)
        node.send_signal(signal.SIGSTOP)
        wait_for(lambda: '"dropped": 1' in (out / "metrics.jsonl").read_text())
        node.send_signal(signal.SIGCONT)
        assert "did not answer in 12 s" in ended(running)
        assert fedsim.load(out).history["clients"].iloc[-1] == 4
        assert_g_is_the_mean(out, hospitals.bundles)

    def test_the_server_is_killed_and_resumed(self, hospitals, run, tmp_path):
        out = tmp_path / "out"
        running = hospitals.submit(out, CLIP21)
        after_round_one(out)
        running.send_signal(signal.SIGSTOP)  # its open connection must not keep the SuperLink alive
        hospitals.kill(hospitals.server)
        running.send_signal(signal.SIGCONT)
        expected = hospitals.simulate(run, CLIP21)
        errors = ended(running, status=1)
        assert "The server was lost" in errors and "Traceback" not in errors
        assert not (out / "summary.json").exists()
        hospitals.start_server()
        ended(hospitals.fedsim("resume", out))
        assert_same_model(expected, fedsim.load(out), 1e-6)
        assert_g_is_the_mean(out, hospitals.bundles)

    def test_bisr_noise_and_a_budget_outlast_a_killed_node_and_server(self, hospitals, tmp_path):
        out, site = tmp_path / "out", hospitals.sites[3]
        reading = {"target": "num", "positive": [1, 2, 3, 4], "categorical": ["cp"]}
        words = [
            f"{DISEASE} strategy=dp_sgd model=mlp model.hidden=[1000] rounds=16",
            "data.public={age:{center:55,scale:10},sex:{center:0.5,scale:0.5},cp:[1,2,3,4]}",
            "privacy=bisr privacy.trust=local privacy.bands=4 privacy.epsilon=0.05",
            "participation.per_round=200",
        ]
        running = hospitals.submit(out, *words)
        after_round_one(out)
        hospitals.kill(running)
        hospitals.kill(hospitals.nodes[site])
        plan = json.loads((out / "checkpoint/plan.json").read_text())["plan"]
        budget = {"epsilon": 0.06, "delta": 1e-5, "unit": "example"}
        reading["features"] = ["age", "sex", "cp"]
        configure(hospitals.folder / site, budget=budget, data=reading)
        hospitals.start_node(site)
        ended(hospitals.fedsim("resume", out))
        assert "past its budget" in ended(hospitals.submit(tmp_path / "again", *words), status=2)
        assert [len(ledger(bundle)) for bundle in hospitals.bundles] == [1] * 4

        # At this ε the model's change is all noise: from each site, Σ_t (q * z)_t.
        model = connected(*words, f"data.path={hospitals.folder}/pooled").federation.model
        change = model.from_tensors(tensors(fedsim.load(out))) - model.initial
        step = 0.1 * plan["noise_multiplier"] / plan["divisor"]
        sums = np.cumsum([1, -1 / 2, -1 / 8, -1 / 16, *[0] * 12])
        bisr = np.linalg.norm(sums)  # independent noise has 4
        assert change.std() == pytest.approx(step * bisr * 4**0.5, rel=0.05)


def test_a_throw_away_cluster_stays_on_loopback_and_leaves_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.2:1")  # it must not be used for loopback
    words = "data=mixture data.clients=12 data.split=clients data.test_fraction=0.2 strategy=glm"
    reached = traced_connections([*words.split(), "runtime=flower", "out=out"], tmp_path)
    assert {host for host, _ in reached} == {"127.0.0.1"}
    assert not list((tmp_path / "scratch").iterdir())
    assert_same_model(run(words), fedsim.load(tmp_path / "out"), 1e-9)
