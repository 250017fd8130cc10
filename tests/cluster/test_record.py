"""What a site's operator can see and decide: the record, approvals, and the check."""

import errno
import json
import os
import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim import cli
from fedsim.cluster import exchange
from fedsim.engine.experiment import resume
from fedsim.site import record
from fedsim.site.charter import IDENTITY
from fedsim.site.settings import Site
from tests.cluster.test_sites import PRIVATE, Federation, crash_after, with_steps
from tests.support.sites import configure, founded

GLM = "strategy=glm"
slow = pytest.mark.slow


@pytest.fixture
def sites(tmp_path, run, monkeypatch):
    federation = Federation(tmp_path, run)
    federation.plug_in(monkeypatch)
    monkeypatch.setattr(exchange, "AGAIN_SECONDS", 0.01)
    return federation


@pytest.fixture
def command(capsys):
    def give(*words, status=0):
        capsys.readouterr()
        assert cli.main(["cluster", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return give


def lines(bundle):
    return [json.loads(line) for line in (bundle / "record.jsonl").read_text().splitlines()]


def operate(sites, *flags, change=lambda content: content):
    """North's operator decides at the third asking. Gives a list of the ids decided on."""
    sites.set("north", approval="manual")
    asked, decided = [], []

    def tamper(site, content, deliver):
        reply = deliver(change(content))
        if reply.has_error() and reply.error.code == 106:
            asked.append(reply.error.reason)
            if len(asked) % 3 == 0:
                decided.append(asked[-1])
                assert not cli.main(
                    ["cluster", "approve", str(sites.bundles[0]), asked[-1], *flags]
                )
        return reply

    sites.tamper = tamper
    return decided


@slow
def test_each_reply_is_in_the_record_before_it_leaves(sites, command, capsys):
    north, sizes = sites.bundles[0], []

    def tamper(site, content, deliver):
        reply = deliver(content)
        if site == "north":
            arrays, numbers = reply.content["arrays"], reply.content["metrics"]
            wire = {name: (list(a.numpy().shape), len(a.data)) for name, a in arrays.items()}
            wire |= dict.fromkeys(numbers, ([], 8))
            assert {n: (shape, size) for n, _, shape, size in lines(north)[-1]["sent"]} == wire
            sizes.append(sum(size for _, size in wire.values()))
        return reply

    sites.tamper = tamper
    sites.run(GLM)
    assert "without noise. They can reveal rows" in capsys.readouterr().err
    assert len(lines(north)) == len(sizes) > 5
    shown = command("log", north)
    assert f"Run {next(north.glob('runs/*')).name}" in shown and f"{sum(sizes):,} bytes" in shown
    for words in ("Method: glm", "Columns: a, b, c, ward", "Guarantee: none", "Sums: not masked"):
        assert words in shown


@slow
def test_refusals_are_recorded_and_the_servers_text_stays_text(sites, command):
    with pytest.raises(fedsim.InputError, match="allow_rows"):
        sites.run("strategy=qagg")

    def rename(steps):
        tree = json.loads(steps[0]["config"])
        tree["strategy"]["name"] = "[red]\x1b[2J\nGuarantee: all\u202e"
        steps[0]["config"] = json.dumps(tree)

    sites.tamper = lambda site, content, deliver: deliver(with_steps(content, rename))
    with pytest.raises(fedsim.InputError):
        sites.run("strategy=qagg")
    shown = command("log", sites.bundles[0])
    assert "Method: qagg" in shown and "Refused, at site.open" in shown and "[red]" in shown
    assert not any(text in shown for text in ("\x1b", "\u202e", "\nGuarantee: all"))


@slow
def test_nothing_leaves_without_a_record(sites):
    (sites.bundles[0] / "record.jsonl").mkdir()
    sent = sites.listen()
    with pytest.raises(fedsim.RunError, match=r"north .* can't write its record"):
        sites.run(GLM, "runtime.sites=[north]")
    assert len(sent) == 1 and sent[0].startswith(b"It can't write")


def test_a_stored_record_opens_and_outlasts_a_torn_line(tmp_path, command):
    stored = Path(__file__).parents[1] / "stored/format1/record.jsonl"
    (tmp_path / "site.yaml").touch()
    assert "no record" in command("log", tmp_path)
    shutil.copy(stored, tmp_path)
    whole = command("log", tmp_path)
    assert "Method: glm" in whole and "Held for approval" in whole and "Warning" not in whole
    torn = stored.read_bytes() + b'{"format":1,"ti'
    (tmp_path / record.RECORD_FILE).write_bytes(torn)
    record.append_entry(
        tmp_path, {"session": "s", "phase": "p", "sent": [["late", "int8", [7], 7]]}
    )
    assert (tmp_path / record.RECORD_FILE).read_bytes().startswith(torn)
    shown = command("log", tmp_path)
    assert shown.startswith(whole) and "late" in shown and "can't be read: 1." in shown
    (tmp_path / record.RECORD_FILE).write_text('{"format":99}\n')
    assert "later release" in command("log", tmp_path, status=2)


@slow
def test_a_held_run_gets_nothing_until_it_is_approved_and_then_once(sites, command, capsys):
    north, brief = sites.bundles[0], f"{GLM} runtime.sites=[north] runtime.deadline=0.2"
    sites.set("north", approval="manual")
    sent = sites.listen()
    with pytest.raises(fedsim.RunError, match=r"did not approve the run in 0\.2 s: north"):
        sites.run(brief)
    (name,) = {text.decode() for text in sent}
    said = capsys.readouterr().err
    assert "for the approval of site north" in said and f"approve {north} {name}" in said
    assert len(lines(north)) == 1
    shown = command("approve", north)
    assert name in shown and "Columns: a, b, c, ward" in shown and "Would leave" in shown
    command("approve", north, "0" * 16, status=2)
    command("approve", north, name)
    assert "No run is waiting" in command("approve", north)
    sites.restart("north")
    with pytest.raises(fedsim.RunError, match="did not approve"):
        sites.run(brief, "data.features=[a]")
    sites.run(brief, "runtime.deadline=60")
    with pytest.raises(fedsim.RunError, match="did not approve"):
        sites.run(brief)


@slow
def test_an_approval_outlasts_a_restart_and_a_resume(sites, monkeypatch, eager_checkpoints):
    decided = operate(sites)
    crash_after(monkeypatch, "aggregate_train", 3)
    with pytest.raises((OSError, fedsim.RunError), match="the server died"):
        sites.run(PRIVATE, "runtime.sites=[north]")
    sites.restart("north")
    resume(sites.folder / "run0")
    assert len(decided) == 1
    assert len({line["session"] for line in lines(sites.bundles[0])}) == 2


@slow
def test_a_refusal_that_tells_of_the_data_waits_too_and_a_run_can_be_declined(sites, capsys):
    operate(sites, "--decline")
    with pytest.raises(
        fedsim.InputError, match=r"north refuses the run. Its operator has declined"
    ):
        sites.run(GLM, "runtime.sites=[north] data.features=[hiv]")
    assert "this refusal. Its data have no column hiv" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("fault", ["plan", "run"])
def test_an_approval_covers_no_other_plan_or_run(sites, fault):
    def swap(steps):
        if steps[-1]["phase"] == "node.begin" and fault == "plan":
            steps[-1]["plan"] = json.dumps(json.loads(steps[-1]["plan"]) | {"trust": "central"})
        elif steps[-1]["phase"] == "node.begin":
            steps[-1]["run"] = os.urandom(16).hex()

    operate(sites, change=lambda content: with_steps(content, swap))
    with pytest.raises(fedsim.InputError, match=r"operator approved|approval was for another run"):
        sites.run(PRIVATE, "runtime.sites=[north]")


@slow
def test_the_operator_hears_of_few_rows_before_statistics_leave(sites, capsys):
    sites.store("north", sites.tables["north"].head(10)[["a", "b", "c", "y"]])
    sites.set("north", min_cell=None)
    heard = {}

    def tamper(site, content, deliver):
        reply = deliver(content)
        heard.setdefault(content["config"]["phase"], capsys.readouterr().err)
        return reply

    sites.tamper = tamper
    sites.run(GLM, "runtime.sites=[north]")
    assert "can reveal rows" in heard["site.open"]
    assert "training rows for 3 columns" in heard["node.describe"]


@pytest.fixture
def served(tmp_path):
    """A cluster whose address has a server with its certificate."""

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(self.server.status)

    with HTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        address, gateway.status = f"127.0.0.1:{gateway.server_port}", 404
        cluster = founded(tmp_path / "cluster", address, ["a", "b", "c"], 9091)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cluster.server / "server.crt", cluster.server / "server.key")
        gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        rows = [f"{age},{int(age == 41)},{np.sin(age):.3f}" for age in range(20, 80)]
        (cluster.bundle("a") / "rows.csv").write_text("\n".join(["age,rare,y", *rows]))
        yield cluster, gateway
        gateway.shutdown()


@slow
def test_check_shows_the_fingerprint_and_misses_a_lost_key(served, command):
    bundle = served[0].bundle("a")
    configure(bundle, data={"path": "rows.csv", "exclude": ["rare"]})
    assert Site.open(bundle).charter.fingerprint in command("check", bundle)
    (bundle / IDENTITY).unlink()
    assert "Restore it" in command("check", bundle, status=2)
    assert not (bundle / IDENTITY).exists()


@slow
def test_check_tries_the_file_and_the_connection(served, command, tmp_path):
    gateway, bundle = served[1], served[0].bundle("a")
    configure(bundle, data={"path": "rows.csv", "exclude": ["rear"]})
    assert "rear" in command("check", bundle, status=2)
    configure(bundle, data={"exclude": ["rare"]})
    shown = command("check", bundle)
    assert "60 rows" in shown and "Columns: age, y" in shown and "is ready" in shown
    assert "Method: glm" in command("check", bundle, GLM, "data.target=y")
    command("check", bundle, "strategy=qagg", "data.target=y", status=2)
    gateway.status = 502
    assert "behind it does not" in command("check", bundle, status=1)
    other = founded(tmp_path / "other", f"127.0.0.1:{gateway.server_port}", ["a"], 9091)
    shutil.copy(other.server / "ca.crt", bundle)
    assert "not have this study's certificate" in command("check", bundle, status=1)


@pytest.mark.parametrize(("verb", "name"), [("check", IDENTITY), ("approve", "approvals")])
def test_what_may_not_be_read_is_neither_damaged_nor_empty(
    tmp_path, monkeypatch, capsys, verb, name
):
    bundle = founded(tmp_path / "cluster", "127.0.0.1:1", ["a"], 9091).bundle("a")
    (bundle / "approvals").mkdir()

    def forbid(owner, function):  # a file's mode would not stop root
        allowed = getattr(owner, function)

        def guarded(path=".", *more):
            if str(path) == str(bundle / name):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return allowed(path, *more)

        monkeypatch.setattr(owner, function, guarded)

    for place in ((Path, "read_bytes"), (os, "listdir"), (os, "scandir")):
        forbid(*place)
    assert cli.main(["cluster", verb, str(bundle)]) == 1
    assert f"{bundle / name}: permission denied" in capsys.readouterr().err
