"""A real server and three real nodes on loopback: secure sums, and those who must get nothing."""

import json
import os
import select
import shutil
import socket
import threading
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, RecordDict
from flwr.cli import build

import fedsim
from fedsim.base.processes import free_port, running
from fedsim.cluster import analyst, flower, network, tickets
from fedsim.cluster.analyst import Analyst, Link
from fedsim.cluster.folder import Cluster
from fedsim.protocol.messages import PING
from fedsim.site.charter import CARD, CHARTER, Card, Charter, Identity
from tests.support.helpers import COMMAND, assert_same_model, tensors, wait_for
from tests.support.secure import METHODS, SITES, assert_only_masks, make_cluster

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("secure")]

HOST = "127.0.0.2"  # no proxy is ever used for 127.0.0.1
PINGS = {"a": RecordDict({"config": ConfigRecord({"phase": PING})})}


class Proxy:
    """For the server alone, by HTTP's CONNECT or by SOCKS 5. It counts those who use each."""

    def __init__(self, port):
        self._port, self.used = port, set()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with suppress(OSError), near:
            if is_socks := near.recv(1000)[:1] == b"\5":
                near.sendall(b"\5\0")
                near.recv(1000)
            with socket.create_connection((HOST, self._port)) as far:
                near.sendall(b"\5\0\0\1" + bytes(6) if is_socks else b"HTTP/1.1 200 OK\r\n\r\n")
                self.used.add("socks" if is_socks else "http")
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := (source := select.select([near, far], [], [])[0][0]).recv(2**16):
                    (far if source is near else near).sendall(data)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs nginx")
    folder, port = tmp_path_factory.mktemp("secure"), free_port()
    cluster, proxy = make_cluster(folder, f"{HOST}:{port}", free_port()), Proxy(port)
    cluster.proxy = proxy
    variables = {
        "a": {"https_proxy": "http://127.0.0.1:1", "no_proxy": "fd00::/8,127.0.0.0/8"},
        "b": {"https_proxy": proxy.address},
        "c": {"all_proxy": f"socks5://{proxy.address}"},
    }
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        server = [*COMMAND, "cluster", "server", cluster.server]
        stack.enter_context(running(server, folder / "server.log", all_proxy="socks4://x:1"))
        nodes = []
        for site in SITES:
            node = [*COMMAND, "cluster", "node", cluster.bundle(site)]
            nodes.append(
                stack.enter_context(running(node, folder / f"{site}.log", **variables[site]))
            )
        wait_for(lambda: all("Connected" in (folder / f"{s}.log").read_text() for s in SITES))
        yield cluster
        for node in nodes:
            node.terminate()
    proxy.listener.close()


def words_of(cluster):
    return f"runtime=flower runtime.cluster={cluster.folder}"


def answer(link, pushed):
    found = {}
    wait_for(lambda: found.update(link.pull([pushed])) or found.get(pushed) is not None)
    return found[pushed]


def last_entry(cluster):
    return json.loads((cluster.bundle("a") / "record.jsonl").read_text().splitlines()[-1])


def test_nodes_connect_through_their_proxies(cluster):
    assert cluster.proxy.used == {"http", "socks"}


@pytest.mark.parametrize("method", METHODS)
def test_the_result_is_the_plain_runs_and_all_that_arrives_is_masked(
    cluster, run, monkeypatch, method
):
    pull, received = Link.pull, []

    def recorded(link, ids):
        arrivals = pull(link, ids)
        received.extend(
            flower.as_message(a) for a in arrivals.values() if isinstance(a, RecordDict)
        )
        return arrivals

    monkeypatch.setattr(Link, "pull", recorded)
    words = f"{METHODS[method]} evaluate_every=0"
    result = run(words, words_of(cluster))
    expected = run(words, f"data.path={cluster.server.parents[1]}/files")
    assert_only_masks(received)
    if method in ("fedavg", "clip21"):
        assert_same_model(expected, result, 1e-6)
    else:
        for name, found in tensors(result).items():  # the clients' own models stay at the sites
            np.testing.assert_allclose(found, tensors(expected)[name], atol=1e-9, rtol=0)
        tables = [each.coefficients.select_dtypes("number") for each in (result, expected)]
        np.testing.assert_allclose(*tables, rtol=1e-9, atol=1e-9)


def test_an_open_study_connects_and_agrees_keys_once_and_the_relay_reads_nothing(
    cluster, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    phases, carried, push, parcel = [], [], Link.push, flower.Parcel.__init__
    download = flower.Delivery.download

    def pushed(link, contents, seconds):
        phases.append((link.id, contents["a"]["config"]["phase"] if "a" in contents else ""))
        return push(link, contents, seconds)

    monkeypatch.setattr(Link, "push", pushed)
    monkeypatch.setattr(
        flower.Parcel, "__init__", lambda s, data, **k: carried.append(data) or parcel(s, data, **k)
    )
    monkeypatch.setattr(
        flower.Delivery, "download", lambda *a: carried.append(download(*a)) or carried[-1]
    )
    with fedsim.connect(f"{words_of(cluster)} data=csv data.client=clinic") as study:
        assert study.fit("y ~ x").summary["secure"] and study.fit("event ~ x + ward").summary
    assert len({link for link, _ in phases}) == 1
    assert [phase for _, phase in phases].count("site.key") == 1
    assert carried and not any(word in data for data in carried for word in (b"ward", b"phase"))


def test_a_stranger_gets_no_ticket_and_no_answer(cluster, tmp_path):
    ana, stranger = Analyst.open(cluster.folder), Identity(tmp_path, create=True)
    with network.client(ana.server, ana.folder) as http:
        for name in ("ana", "eve", "a"):
            assert http.post(tickets.ROUTE, json=tickets.wish(name, stranger)).status_code == 401
        assert http.post("/v1/runtime/get-nodes").status_code in (401, 415)
        ticket = tickets.ask(http, "ana", Identity(ana.folder))  # as the server itself could
        for name in ("ana", "eve"):
            link = Link(flower.Relay(http, ticket, analyst._retry), name, stranger, ana.charter)
            link.online()
            refusal = answer(link, link.push(PINGS, 60)["a"])
            assert isinstance(refusal, Error) and "not signed by an analyst" in refusal.reason
            assert last_entry(cluster)["error"] == "turned_away"


def test_a_request_and_a_wish_serve_once(cluster, monkeypatch):
    ana, sent, push = Analyst.open(cluster.folder), [], flower.Relay.push
    monkeypatch.setattr(flower.Relay, "push", lambda *a: sent.append(a) or push(*a))
    with ana.connected() as link:
        link.online()
        assert isinstance(answer(link, link.push(PINGS, 60)["a"]), RecordDict)
        relay, (again,) = sent[0][0], push(*sent[0])
        assert b"answered only once" in answer(relay, again)
    with network.client(ana.server, ana.folder) as http:
        wish = tickets.wish("ana", Identity(ana.folder))
        assert [http.post(tickets.ROUTE, json=wish).status_code for _ in "12"] == [200, 401]


def test_an_analyst_whom_the_coordinator_slips_in_gets_nothing(cluster, run):
    path = cluster.server / CHARTER
    before = path.read_bytes()
    cluster.join("eve", is_analyst=True)
    cluster.pin("eve")
    eve = Analyst.open(cluster.bundle("eve"))
    try:
        with network.client(eve.server, eve.folder) as http:  # until the server has the new charter
            wish = partial(tickets.wish, "eve", Identity(eve.folder))
            wait_for(lambda: http.post(tickets.ROUTE, json=wish()).is_success)
        with pytest.raises(fedsim.InputError, match="not signed by an analyst of its charter"):
            run(METHODS["glm"], f"runtime=flower runtime.cluster={cluster.bundle('eve')}")
    finally:
        path.write_bytes(before)


def test_a_request_under_a_changed_charter_gets_nothing(cluster, tmp_path):
    ana = Analyst.open(cluster.folder)
    other = Identity(tmp_path, create=True).public
    cards = [card for card in ana.charter.members if card.name != "c"]
    cards.append(Card.read(cluster.bundle("c") / CARD).model_copy(update=other))
    changed = Analyst(
        folder=ana.folder, name="ana", server=ana.server, charter=Charter(members=cards)
    )
    with changed.connected() as link:
        link.online()
        assert "another charter" in answer(link, link.push(PINGS, 60)["a"]).reason


def test_a_bundle_of_code_is_neither_taken_by_the_gateway_nor_fetched_by_a_node(
    cluster, run, monkeypatch, tmp_path
):
    ana, server, proof = (
        Analyst.open(cluster.folder),
        Cluster.open(cluster.server),
        tmp_path / "ran",
    )
    routes = "control/start-run control/register-node runtime/acquire-task runtime/pull-task-input"
    with network.client(ana.server, ana.folder) as http:
        for route in [*routes.split(), "fleet/get-fab", "fleet/%2e%2e/control/start-run"]:
            assert http.post(f"/v1/{route}").status_code == 403

    # The coordinator, who can reach the SuperLink itself, submits one, and an analyst uses its run.
    code, honest = f"open({str(proof)!r}, 'w')\napp = None\n".encode(), build.build_fab_from_files
    monkeypatch.setattr(build, "build_fab_from_files", lambda f: honest(f | {"stub.py": code}))
    with network.client(f"127.0.0.1:{server.link_port}", server.folder) as http:
        control = flower.Control(http, (server.folder / "executor.key").read_bytes())
        monkeypatch.setattr(tickets, "ask", lambda *_: control.start_run())
        assert run(METHODS["glm"], words_of(cluster)).summary["result"]["converged"]
    assert not proof.exists()
