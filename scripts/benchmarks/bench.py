"""What a section measures with: a scratch folder, and a worker process for each contestant."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from benchmarks.processes import last_words, running

THREADS = 2
JOB_SECONDS = 900
NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class Failure(Exception):
    """A run broke, or two that should agree don't."""


@dataclass(frozen=True)
class Worker:
    connection: Connection
    log: Path

    def __call__(self, job: str, *arguments: object) -> Any:
        """`job` names a function in this package, such as `ours.run`."""
        try:
            self.connection.send((job, arguments))
            if self.connection.poll(JOB_SECONDS):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            pass
        raise Failure(f"{job} did not finish:\n\n```\n{last_words(self.log)}\n```")


class Bench:
    def __init__(self, folder: Path, repeats: int, small: bool) -> None:
        self.folder, self.repeats, self.small = folder, repeats, small
        # Runs that are slow to start are repeated less, and their spread is over their rounds.
        self.slow_repeats = -(-repeats // 3)
        self._workers = ExitStack()
        # Without this file in its home folder, a Ray head asks cloud services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")

    def worker(self, threads: int = THREADS, python: str | Path = sys.executable) -> Worker:
        """It lasts as long as the section, and sleeps while others are timed."""
        return self._workers.enter_context(self._started(threads, python))

    def fresh(
        self, threads: int = THREADS, python: str | Path = sys.executable
    ) -> AbstractContextManager[Worker]:
        """For a job whose memory is measured, or that may leave threads or processes running."""
        return self._started(threads, python)

    def close(self) -> None:
        self._workers.close()

    @contextmanager
    def _started(self, threads: int, python: str | Path) -> Iterator[Worker]:
        variables = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS")}
        variables |= dict.fromkeys(("HOME", "TMPDIR", "FLWR_HOME"), str(self.folder))
        variables |= NO_CALLS_HOME | {"CUDA_VISIBLE_DEVICES": ""}
        near, far = Pipe()
        command, log = [python, "-m", "benchmarks.worker", far.fileno()], self.folder / "log"
        options = {"env": os.environ | variables, "cwd": self.folder, "pass_fds": [far.fileno()]}
        with near, running(command, log, **options):
            far.close()
            yield Worker(near, log)
