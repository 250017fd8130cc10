"""docs/tutorial-federation.md, followed block by block on loopback.

What keeps running gets a process of its own, and the other commands run in this one.
"""

import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import fedsim
from fedsim.base.processes import free_port, running
from fedsim.cli import main
from tests.support.helpers import COMMAND, coefficients, wait_for
from tests.support.sites import configure

PAGE = Path(__file__).parents[2] / "docs/tutorial-federation.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SITES = ["north", "south", "west"]
OWN_TERMINAL = ("fedsim cluster server", "fedsim cluster node", "fedsim run")


class Reader:
    """Plays the coordinator and all the operators. The page shows only the steps of `north`."""

    def __init__(self, stack, capsys):
        self._stack, self._capsys = stack, capsys
        self.processes = {}
        self.screens = {}  # for each site, a function that gives its latest command's output

    def sh(self, block):
        for line in block.replace("\\\n", " ").splitlines():
            if " init " in line:
                line += f" --link-port {free_port()}"
            if re.search(r"north( ID)?$", line):
                self.screens = {site: self._type(self._as_at(site, line)) for site in SITES}
            else:
                self.screens = dict.fromkeys(SITES, self._type(line))

    def python(self, block):
        exec(block, {})

    def yaml(self, block):
        for name in re.findall(r"(\w+): ssh-ed25519 \.\.\.", block):
            own_line = re.search(rf"{name}: ssh-ed25519 \S+", self.screens[name]())[0]
            block = block.replace(f"{name}: ssh-ed25519 ...", own_line)
        for site in SITES:
            configure(Path(site), **yaml.safe_load(block))

    def text(self, block):
        """Waits until each site's screen has these lines. `...` and `ID` stand for anything."""
        for site, screen in self.screens.items():
            for line in block.splitlines():
                line = line if "south" in line else line.replace("north", site)
                self._wait_to_see(
                    ".+".join(map(re.escape, re.split(r"\.\.\.|\bID\b", line))), screen
                )

    def _wait_to_see(self, pattern, screen):
        def seen():
            failed = [log for log, process in self.processes.items() if process.poll()]
            assert not failed, failed[0].read_text()
            return re.search(pattern, screen())

        try:
            wait_for(seen)
        except AssertionError as error:
            raise AssertionError(f"{pattern} is not in:\n{screen()}") from error

    def _as_at(self, site, line):
        if line.endswith(" ID"):
            line = line.removesuffix("ID") + re.search(r"Run (\w+) is", self.screens[site]())[1]
        return line.replace("north", site)

    def _type(self, line):
        words = shlex.split(line)[1:]
        if line.startswith(OWN_TERMINAL):
            log = Path("_".join(words[:3] if words[0] == "cluster" else words[:1]) + ".log")
            self.processes[log] = self._stack.enter_context(running([*COMMAND, *words], log))
            return log.read_text
        if not line.startswith("fedsim"):
            subprocess.run(line, shell=True, check=True)
            return str
        if words[1] == "log":  # the reader has seen the run end
            assert self.processes[Path("run.log")].wait(120) == 0, Path("run.log").read_text()
        status, output = main(words), "".join(self._capsys.readouterr())
        assert status == 0, output
        return lambda: output


@pytest.mark.slow
@pytest.mark.xdist_group("secure")
def test_the_tutorial_leads_from_nothing_to_a_secure_run(tmp_path, monkeypatch, capsys):
    if not (shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("needs nginx")
    monkeypatch.chdir(tmp_path)
    page = PAGE.read_text().replace(":8443", f":{free_port()}")
    with ExitStack() as stack:
        reader = Reader(stack, capsys)
        for language, block in BLOCK.findall(page):
            getattr(reader, language)(block)
        assert reader.processes.pop(Path("run.log")).wait() == 0
        for process in reversed(reader.processes.values()):
            process.send_signal(signal.SIGINT)
        assert [process.wait(60) for process in reader.processes.values()] == [130] * 4

    result = fedsim.load("runs/pressure")
    assert result.summary["secure"]["sites"] == 3
    for term, truth in {"age": 0.5, "smoker": 8}.items():
        assert coefficients(result).loc[term, "estimate"] == pytest.approx(truth, rel=0.2)
    shown = [Path(f"cluster_node_{site}.log").read_text() for site in SITES]
    assert len({re.search(r"fingerprint: (\w+)", text)[1] for text in shown}) == 1
