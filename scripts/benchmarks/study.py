"""Jobs on a real study, with a server, its gateway and nodes, set up by fedsim's own commands."""

import math
import select
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import fedsim
from fedsim.base.processes import free_port, running
from fedsim.cli import main

ROWS = 300
HIDDEN_NUMBERS = 5  # parameters for each hidden unit, with three inputs and one output


def logistic_fits(count: int) -> list[float]:
    """Seconds for each, after a first one. The terms change, as when an analyst explores."""
    with _study(["north", "south", "west"], free_port()) as words, fedsim.connect(words) as study:
        seconds = []
        for number in range(count + 1):
            terms = ["age + smoker", "age + dose", "age + smoker + dose", "age * smoker"][
                number % 4
            ]
            began = time.perf_counter()
            study.fit(f"ill ~ {terms}")
            seconds.append(time.perf_counter() - began)
        return seconds[1:]


def slow_reply(size: float, bits_a_second: float) -> tuple[float, int]:
    """Seconds for a round whose reply has that size, and the bytes that the site sent in it."""
    link = SlowUplink(port := free_port(), bits_a_second / 8)
    rules = {"server": link.address, "secure": False, "methods": ["fedavg"]}
    model = f"model=mlp model.hidden=[{int(size / 4 / HIDDEN_NUMBERS)}] strategy.lr=1e-8"
    with _study(["north"], port, rules) as words:
        more = f"data.formula=ill~age+smoker+dose strategy=fedavg {model} rounds=1 evaluate_every=0"
        done = fedsim.run([*words, *more.split()])
        return done.summary["timing"]["seconds_per_round"], link.sent


def counted_and_carried(hidden: int, ways: list[list[str]]) -> list[tuple[int, int, int, int]]:
    """Of some rounds at one site: the history's bytes up and the wire's, and likewise down."""
    link = SlowUplink(port := free_port(), math.inf)
    rules = {"server": link.address, "secure": False, "methods": ["fedavg"], "allow_rows": True}
    more = f"data.formula=ill~age+smoker+dose strategy=fedavg model=mlp model.hidden=[{hidden}]"
    more += " strategy.lr=1e-8 strategy.batch_size=null rounds=5 evaluate_every=0"

    def count(words: list[str]) -> tuple[int, int, int, int]:
        marks: list[tuple[int, int]] = []
        done = fedsim.run(words, on_round=lambda _: marks.append((link.sent, link.received)))
        later, (sent, received) = done.history[1:], np.subtract(marks[-1], marks[0])
        return later["bytes_up"].sum(), sent, later["bytes_down"].sum(), received

    with _study(["north"], port, rules) as words:
        return [count([*words, *more.split(), *way]) for way in ways]


class SlowUplink:
    """A relay to a port of loopback, which holds up what is sent to that port."""

    def __init__(self, port: int, bytes_a_second: float) -> None:
        self._port, self._rate, self.sent, self.received = port, bytes_a_second, 0, 0
        self._lock = threading.Lock()  # all connections share the line
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            near = self._listener.accept()[0]
            threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(2**13):
                if source is near:
                    with self._lock:
                        self.sent += len(data)
                        time.sleep(len(data) / self._rate)
                else:
                    self.received += len(data)
                (far if source is near else near).sendall(data)


@contextmanager
def _study(sites: list[str], port: int, rules: dict | None = None) -> Iterator[list[str]]:
    """Gives the analyst's words."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server, invited = folder / "study", ["--invitation", folder / "study/invitation.yaml"]
        _command("init", server, "--address", f"127.0.0.1:{port}", "--link-port", free_port())
        _command("join", folder / "ana", *invited, "--analyst")
        for seed, site in enumerate(sites):
            _patients(seed).to_csv(folder / f"{site}.csv", index=False)
            _command("join", folder / site, *invited, "--data", folder / f"{site}.csv")
            path = folder / site / "site.yaml"
            path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | (rules or {})))
        _command("add", server, *folder.glob("*/card.yaml"))
        for member in [*sites, "ana"]:
            _command("trust", folder / member, server / "charter.yaml")
        cluster = [sys.executable, "-m", "fedsim", "cluster"]
        stack.enter_context(running([*cluster, "server", server], folder / "log"))
        for site in sites:
            stack.enter_context(running([*cluster, "node", folder / site], folder / "log"))
        deadline = time.monotonic() + 120
        while (said := (folder / "log").read_text()).count("Connected.") < len(sites):
            if time.monotonic() > deadline or "Error:" in said:
                raise RuntimeError(f"The study did not start:\n{said}")
            time.sleep(0.2)
        yield ["runtime=flower", f"runtime.cluster={folder / 'ana'}", "data=csv"]


def _command(*words: object) -> None:
    if main(["cluster", *map(str, words)]):
        raise RuntimeError(f"fedsim cluster {words[0]} failed.")


def _patients(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age, smoker, dose = rng.integers(30, 80, ROWS), rng.integers(0, 2, ROWS), rng.random(ROWS)
    ill = (age - 55) / 20 + smoker - dose + rng.logistic(size=ROWS) > 0
    return pd.DataFrame({"age": age, "smoker": smoker, "dose": dose, "ill": ill.astype(int)})
