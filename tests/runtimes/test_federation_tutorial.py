"""docs/tutorials/federation.md, followed block by block, with each member on a host of its own."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fedsim
from tests.support.helpers import COMMAND, coefficients, wait_for
from tests.support.hosts import SERVER, Hosts

PAGE = Path(__file__).parents[2] / "docs/tutorials/federation.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SITES = ["north", "south", "west"]
OWN_TERMINAL = ("fedsim cluster server", "fedsim cluster node", "fedsim run")


class Reader:
    """Plays all the parts. Of the operators' steps, the page shows only those of `north`."""

    def __init__(self, hosts):
        self._hosts, self.running = hosts, {}
        self._screens = {}  # for each site, the file with its latest command's output

    def sh(self, block):
        for line in block.replace("\\\n", " ").splitlines():
            is_each = "north" in line and "south" not in line
            lines = [line.replace("north", site) for site in SITES] if is_each else [line]
            typed = list(map(self._type, lines))
            for log, process in typed:
                if line.startswith(OWN_TERMINAL):
                    self.running[log] = process
                else:
                    assert process.wait(120) == 0, log.read_text()
            self._screens = {site: typed[n * is_each][0] for n, site in enumerate(SITES)}

    def python(self, block):
        if "fedsim" not in block:
            return exec(block, {})
        assert self.running.pop(Path("run.log")).wait(120) == 0, Path("run.log").read_text()
        log, process = self._start("ana", "study", sys.executable, "-c", block)
        assert process.wait(120) == 0, log.read_text()

    def yaml(self, block):
        for path in (Path(site, "site.yaml") for site in SITES):
            path.write_text(re.sub(rf"(?m)^{block.split()[0]}.*\n", block, path.read_text()))

    def text(self, block):
        """Waits until each site's screen has these lines. `...` and `ID` stand for anything."""
        for site, screen in self._screens.items():
            for line in block.replace("north", site).splitlines():
                pattern = ".+".join(map(re.escape, re.split(r"\.\.\.|\bID\b", line)))
                try:
                    wait_for(lambda pattern=pattern, screen=screen: self._shows(screen, pattern))
                except AssertionError as error:
                    raise AssertionError(f"{pattern} is not in:\n{screen.read_text()}") from error

    def _shows(self, screen, pattern):
        failed = [log for log, process in self.running.items() if process.poll()]
        assert not failed, failed[0].read_text()
        return re.search(pattern, screen.read_text())

    def _type(self, line):
        program, *words = shlex.split(line)
        if program != "fedsim":
            return Path("mail.log"), subprocess.Popen([program, *words])
        if words[0] == "run":
            return self._start("ana", "run", *COMMAND, *words)
        return self._start(words[2], f"{words[1]}_{words[2]}", *COMMAND, *words)

    def _start(self, host, name, *command):
        with (log := Path(f"{name}.log")).open("w") as output:
            return log, self._hosts.start(host, *command, stdout=output, stderr=output)


@pytest.mark.slow
@pytest.mark.xdist_group("secure")
def test_the_tutorial_leads_from_nothing_to_an_open_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hosts = Hosts(tmp_path, ["study", *SITES, "ana"])
    try:
        reader = Reader(hosts)
        for language, block in BLOCK.findall(PAGE.read_text().replace("127.0.0.1", SERVER)):
            getattr(reader, language)(block)
        for process in reversed(reader.running.values()):
            process.send_signal(signal.SIGINT)
        assert [process.wait(60) for process in reader.running.values()] == [130] * 4
    finally:
        assert not hosts.stop()

    result = fedsim.load("runs/pressure")
    assert result.summary["secure"]["sites"] == 3
    for term, truth in {"age": 0.5, "smoker": 8}.items():
        assert coefficients(result).loc[term, "estimate"] == pytest.approx(truth, rel=0.2)
    assert "age:smoker" in Path("study.log").read_text()
    shown = [Path(f"trust_{member}.log").read_text() for member in [*SITES, "ana"]]
    assert len({re.search(r"fingerprint: (.+)", text)[1] for text in shown}) == 1
    secrets = [path.read_bytes() for path in Path().glob("*/*.key")]
    assert len(secrets) == len(set(secrets)) == 2 + 2 * len(SITES) + 1
