"""Real Flower processes on loopback, with a relay between a node and the gateway that fails."""

import math
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from fedsim.base.processes import free_port
from tests.support.helpers import COMMAND, alive, assert_same_model, unequal_table, wait_for
from tests.support.rounds import (
    before_each_round,
)
from tests.support.sites import configure, founded

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("outages")]

# Its requests and replies are far larger than those of the set-up.
WIDE = (
    "data=csv data.target=y data.client=site rounds=2 evaluate_every=0 "
    "strategy=fedavg model=mlp model.hidden=[20000] strategy.lr=1e-5"
)
BULK = 150_000  # bytes in one direction, with none in the other
HANDSHAKE = 22  # the first byte of such a TLS record
OLD_NGINX = """#!/bin/sh
for word; do [ "$word" = -e ] && echo 'nginx: invalid option: "e"' >&2 && exit 1; done
exec {command} "$@"
"""
# Each call may take 2 s in place of 60, so that a stall need not last long.
IMPATIENT = """
import sys
if "node" in sys.orig_argv:
    from fedsim.cluster import network
    network.TIMEOUT = 2
"""


class Relay:
    """It cuts what `faults` names, in order: a transfer up or down halfway, or a handshake."""

    def __init__(self, port):
        self._port, self.faults = port, []
        self.rate, self.sent = math.inf, 0  # bytes a second upwards, and those so far
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            ways, latest, count = {near: ("up", far), far: ("down", near)}, None, 0
            for end in ways:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select(ways, [], [])[0][0]).recv(2**14):
                way, sink = ways[source]
                latest, count = way, len(data) + (count if way == latest else 0)
                if self.faults[:1] == ["handshake"] and data[0] == HANDSHAKE:
                    self.faults.pop(0)
                    return
                if count > BULK and self.faults[:1] == [way]:
                    self.faults.pop(0)
                    if way == "down":  # a reset; an upload gets a plain close
                        near.setsockopt(
                            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                        )
                    return
                if way == "up":
                    self.sent += len(data)
                    time.sleep(len(data) / self.rate)
                sink.sendall(data)


class Study:
    """One site with no patience at all, and an nginx that is like 1.18 and isn't root's."""

    def __init__(self, folder, nginx):
        port = free_port()
        self.folder, self.relay, self.log = folder, Relay(port), folder / "node.log"
        self.cluster = founded(folder / "cluster", f"127.0.0.1:{port}", ["north"], free_port())
        bundle = self.cluster.bundle("north")
        unequal_table().assign(site="north").to_csv(folder / "north.csv", index=False)
        data = {"path": str(folder / "north.csv"), "client": "site"}
        configure(bundle, server=self.relay.address, data=data, min_cell=None)
        if shutil.which("unshare") and not subprocess.run(["unshare", "--user", "true"]).returncode:
            nginx = f"unshare --user {nginx}"
        (folder / "nginx").write_text(OLD_NGINX.format(command=nginx))
        (folder / "nginx").chmod(0o700)
        (folder / "sitecustomize.py").write_text(IMPATIENT)
        self.server = self._start("PATH", "server", self.cluster.server)
        with self.log.open("w") as log:
            self.node = self._start("PYTHONPATH", "node", bundle, "--patience=0", output=log)

    def _start(self, path, *words, output=None):
        """The test's folder comes first in the variable `path`."""
        first = os.pathsep.join(filter(None, [str(self.folder), os.environ.get(path)]))
        command, variables = [*COMMAND, "cluster", *words], os.environ | {path: first}
        return subprocess.Popen(command, env=variables, stdout=output, stderr=output)

    def gateway(self):
        master = psutil.Process(int((self.cluster.server / "nginx.pid").read_text()))
        return [master, *master.children()]

    def said(self, text):
        assert self.server.poll() is None and self.node.poll() is None, self.log.read_text()
        return self.log.read_text().count(text)

    def check_run(self, run, more=""):
        there = f"runtime=flower runtime.cluster={self.cluster.folder} runtime.deadline=150"
        here = f"data.path={self.folder}/north.csv runtime.nodes=1"
        assert_same_model(run(WIDE, more, there), run(WIDE, more, here), 1e-6)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if nginx is None or sys.platform != "linux":
        pytest.skip("needs Linux and nginx")
    study = Study(tmp_path_factory.mktemp("study"), nginx)
    yield study
    study.relay.listener.close()
    for process in (study.node, study.server):
        process.terminate()
        process.wait(60)


@pytest.fixture(autouse=True)
def connected(study):
    wait_for(lambda: study.said("Connected") > study.said("was lost"))


def test_a_run_outlasts_cuts_in_a_download_and_in_an_upload(study, run):
    lost = study.said("was lost")
    study.relay.faults += ["down", "up", "handshake", "up"]
    study.check_run(run)
    assert not study.relay.faults
    assert study.said("was lost") > lost and study.said("Connected again")


def test_a_reply_that_takes_longer_than_a_call_may_is_sent_once(study, run, monkeypatch):
    monkeypatch.setattr(study.relay, "rate", 1.2e6)
    before, size = study.relay.sent, 4 * 5 * 200_000  # float32, with three inputs to each unit
    study.check_run(run, "rounds=1 model.hidden=[200000] strategy.lr=1e-7")
    assert size < study.relay.sent - before < 1.25 * size


def test_a_run_outlasts_a_stalled_gateway_and_a_killed_one(study, run, monkeypatch):
    stalled = study.gateway()

    def go_on_once_noticed(lost):
        try:
            wait_for(lambda: study.said("was lost") > lost)
        finally:
            for process in stalled:
                process.send_signal(signal.SIGCONT)

    def troubled(strategy, number):
        if strategy.federation.deployed and number == 1:
            threading.Thread(target=go_on_once_noticed, args=[study.said("was lost")]).start()
            for process in stalled:
                process.send_signal(signal.SIGSTOP)
        elif strategy.federation.deployed:
            stalled[0].kill()  # its worker is left with the port

    before_each_round(monkeypatch, troubled)
    study.check_run(run)
    assert not any(map(alive, stalled))
