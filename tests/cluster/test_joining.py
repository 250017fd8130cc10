"""Making a study: the invitation, the cards, the charter, the certificate and the units."""

import shutil
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import yaml

import fedsim
from fedsim.cli import main
from fedsim.cluster import folder as server_folder
from fedsim.cluster import server
from fedsim.cluster.folder import Cluster
from fedsim.site.charter import Charter, Identity
from fedsim.site.envelope import SERIALS, Envelope, Header, Reception, TurnedAway
from fedsim.site.settings import Site
from tests.support.hospitals import patients
from tests.support.sites import founded

INIT = "init study --address fed.example.org:8443"
INVITED = "--invitation study/invitation.yaml"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    patients(0).to_csv("rows.csv", index=False)

    def give(words, *more, status=0):
        capsys.readouterr()
        assert main(["cluster", *words.split(), *more]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return give


@pytest.fixture
def joined(command):
    command(INIT)
    command(f"join north {INVITED} --data rows.csv")
    command(f"join ana {INVITED} --analyst")
    command("add study north/card.yaml ana/card.yaml")
    for member in ("north", "ana"):
        command(f"trust {member} study/charter.yaml")
    return command


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_secret_stays_in_the_folder_that_made_it_and_a_command_can_be_given_again(
    joined, tmp_path
):
    before = contents(tmp_path)
    secrets = {str(p.relative_to(tmp_path)) for p, data in before.items() if b"PRIVATE KEY" in data}
    assert secrets == {
        "study/server.key",
        "north/identity.key",
        "north/node.key",
        "ana/identity.key",
    }
    assert all((tmp_path / name).stat().st_mode & 0o077 == 0 for name in secrets)
    for words in (
        INIT,
        f"join north {INVITED} --data rows.csv",
        "add study north/card.yaml ana/card.yaml",
    ):
        joined(words)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{INIT} --sites a b", "Each site makes its own keys"),
        ("init study --address other.example.org:8443", "was made for fed.example.org:8443"),
        ("init north --address fed.example.org:8443", "is not empty"),
        ("init new --address fed.example.org", "not HOST:PORT"),
        (f"join north {INVITED} --analyst", "another role"),
        (f"join ana {INVITED} --data rows.csv", "another role"),
        (f"join study {INVITED} --data rows.csv", "another role"),
        (f"join süd {INVITED} --data rows.csv", "can't be a member's folder"),
        (f"join south {INVITED} --data lost.csv", "there is no"),
        ("join south --invitation north/card.yaml --data rows.csv", "is no invitation"),
        ("join south --invitation rows.csv --analyst", "is no invitation"),
        ("add study north/site.yaml", "later release|is no card"),
        ("add study north", "There is no file"),
        ("trust north ana/card.yaml", "is no charter"),
        ("trust study study/charter.yaml", "has no card.yaml"),
        ("approve north ana --until 2999-01-01", "approval: manual"),
        ("approve north --methods glm", "--until DATE"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_and_changes_nothing(joined, tmp_path, words, message):
    before = contents(tmp_path)
    said = joined(words, status=2)
    assert any(part in said for part in message.split("|")) and contents(tmp_path) == before


def test_a_charter_must_have_the_members_own_card_and_no_name_twice(joined, tmp_path):
    joined(f"join other/north {INVITED} --data rows.csv")
    joined(f"join other/ANA {INVITED} --analyst")
    assert "share a name or a key" in joined("add study other/ANA/card.yaml", status=2)
    pinned = (tmp_path / "north/charter.yaml").read_bytes()
    joined("add study other/north/card.yaml")
    assert "lacks the card of north, or has another" in joined(
        "trust north study/charter.yaml", status=2
    )
    assert (tmp_path / "north/charter.yaml").read_bytes() == pinned
    assert joined("trust ana study/charter.yaml") != joined("trust ana north/charter.yaml")


def test_a_run_needs_an_analysts_folder_with_a_charter(joined, run):
    joined(f"join bob {INVITED} --analyst")
    for name, message in (("study", "is no analyst's folder"), ("bob", "has pinned no charter")):
        with pytest.raises(fedsim.InputError, match=message):
            run(f"runtime=flower runtime.cluster={name} data=csv data.formula=y~x")


@pytest.mark.parametrize(("days", "status"), [(30, 0), (-0.5, 2)])
def test_a_certificate_warns_of_its_end_and_its_renewal_keeps_all_else(
    joined, tmp_path, monkeypatch, days, status
):
    (tmp_path / "north/record.jsonl").write_text("kept")
    before = contents(tmp_path / "north")
    with monkeypatch.context() as patch:
        patch.setattr(server_folder, "LIFETIME", timedelta(days=days))
        authority = server_folder.certificates("fed.example.org")[0]
    for member in ("study", "north", "ana"):
        (tmp_path / member / "ca.crt").write_bytes(authority)
    monkeypatch.setattr("fedsim.cluster.connection.Connection.attend", lambda *_: None)
    monkeypatch.setattr("fedsim.cluster.node.stop_on_sigterm", lambda: None)
    monkeypatch.setattr("os.umask", lambda _: 0)
    said = joined("node north", status=status)
    assert (
        f"certificate expire{'d' if status else 's'} on" in said and "cluster init` again" in said
    )
    if status:
        assert "certificate expired on" in joined("server study", status=2) or not shutil.which(
            "nginx"
        )
    joined(INIT)
    joined(f"join north {INVITED}")
    assert "certificate" not in joined("node north")
    after = contents(tmp_path / "north")
    assert [path.name for path in before if before[path] != after[path]] == ["ca.crt"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units_whatever_the_folder_is_called(tmp_path):
    members = founded(tmp_path / 'a "100%" $study', "127.0.0.1:8443", ["north"])
    units = [
        members.server / "fedsim-server.service",
        members.bundle("north") / "fedsim-node.service",
    ]
    copies = [shutil.copy(unit, tmp_path) for unit in units]
    verdict = subprocess.run(["systemd-analyze", "verify", *copies], capture_output=True, text=True)
    assert verdict.returncode == 0 and "fedsim-" not in verdict.stderr, verdict.stderr
    assert r'\x22100%%\x22 $$study/north"' in units[1].read_text()


def test_the_gateway_has_room_for_every_site(tmp_path):
    config = server.gateway_config(Cluster.open(founded(tmp_path, "127.0.0.1:1", []).server), 2)
    connections = int(config.split("worker_connections")[1].split(";")[0])
    assert connections >= 2 * 3 * 200  # a request takes two, and a site can have three open


@pytest.mark.parametrize(
    "words",
    [
        "cluster node north",
        "cluster server study",
        "run runtime=flower",
        "compare strategy=glm jobs=2",
    ],
)
def test_what_windows_cannot_do_is_refused(joined, monkeypatch, capsys, words):
    monkeypatch.setattr("fedsim.base.processes.sys", type(sys)("sys"))
    monkeypatch.setattr("fedsim.base.processes.sys.platform", "win32", raising=False)
    assert main(words.split()) == 2
    assert "doesn't work on Windows. Run it under WSL" in capsys.readouterr().err


def test_an_upgrade_keeps_the_operators_comments_and_rules(joined, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/site.yaml").write_text(
        "format: 1\nname: no\nserver: old:1\ndata:\n  path: ../rows.csv  # mine\n  target: sbp\n"
        "methods: [dp_sgd]\nbudget: {epsilon: 1, delta: 1e-5, unit: example}\n"
        "roster:\n  a: key\n  b: key\n# Ask Ward 7.\n"
        "allow_rows: false\nallow_scores: false\nmodules: []\n"
    )
    with pytest.raises(fedsim.InputError, match="bundle of an earlier release"):
        Site.open(tmp_path / "old")
    joined(f"join old {INVITED}")
    site, text = Site.open(tmp_path / "old"), (tmp_path / "old/site.yaml").read_text()
    assert (site.name, site.server) == ("no", "fed.example.org:8443")
    assert (site.methods, site.private_methods, site.secure) == ([], ["dp_sgd"], True)
    assert "# mine" in text and "# Ask Ward 7." in text and "roster" not in yaml.safe_load(text)
    assert not (tmp_path / "old/ledger.json").exists()  # a lost one must not pass for an empty one


class TestAnEnvelope:
    @pytest.fixture
    def seal(self, tmp_path):
        self.members = founded(tmp_path, "127.0.0.1:1", ["a", "b"])
        self.charter = Charter.read(self.members.server / "charter.yaml")

        def sealed(**changes):
            usual = {"analyst": "ana", "site": "a", "charter": self.charter.fingerprint}
            usual |= {"connection": "0" * 32, "serial": 1, "expires": time.time() + 60}
            header = Header(**usual | changes).model_dump_json().encode()
            self.hers = Envelope(header, Identity(self.members.folder), self.charter.sites["a"])
            return self.hers.seal_request(b"question")

        return sealed

    def opened(self, request, site="a"):
        """By a node that has just started."""
        return Reception(self.members.bundle(site), site, self.charter).open(request)

    def test_it_is_read_once_even_after_a_restart(self, seal):
        request = seal()
        name, body, envelope = self.opened(request)
        assert (name, body) == ("ana", b"question")
        assert self.hers.open_reply(envelope.seal_reply(b"answer")) == b"answer"
        for old in (request, seal(serial=0)):
            with pytest.raises(TurnedAway, match="only once"):
                self.opened(old)
        assert self.opened(seal(serial=2)) and self.opened(seal(connection="1" * 32))
        (self.members.bundle("a") / SERIALS).write_text("{")
        with pytest.raises(fedsim.InputError, match="could be answered again"):
            self.opened(request)

    def test_it_is_for_one_site_and_charter_and_time(self, seal):
        with pytest.raises(TurnedAway, match="another site"):
            self.opened(seal(), "b")
        for change, cause in (
            ({"charter": "other"}, "charter"),
            ({"expires": 1.0}, "expired"),
            ({"analyst": "b"}, "not signed"),
        ):
            with pytest.raises(TurnedAway, match=cause):
                self.opened(seal(**change))

    def test_no_byte_can_be_changed(self, seal):
        request, site = seal(), Reception(self.members.bundle("a"), "a", self.charter)
        for place in range(len(request)):
            changed = bytearray(request)
            changed[place] ^= 1
            for bad in (bytes(changed), request[:place]):
                with pytest.raises(TurnedAway, match="not signed"):
                    site.open(bad)
