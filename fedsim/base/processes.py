"""Child processes: their environment, and their ending with their parent, however it ends."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedsim.base.errors import InputError

GRACE_SECONDS = 15
PR_SET_PDEATHSIG = 1


@contextmanager
def running(
    command: Sequence[object], log: Path, ending: int = signal.SIGTERM, /, **variables: str
) -> Iterator[subprocess.Popen]:
    """The process has a session of its own, so that Ctrl-C lets us end it in good order.

    If we are killed, Linux sends it the `ending` signal: once for each of our threads.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    log.touch(mode=0o600)
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
            preexec_fn=(lambda: libc.prctl(PR_SET_PDEATHSIG, ending)) if libc else None,
        )
    try:
        yield process
    finally:
        process.send_signal(ending)
        try:
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def refuse_windows(what: str, otherwise: str = "") -> None:
    if sys.platform == "win32":
        raise InputError(f"{what} doesn't work on Windows. Run it under WSL{otherwise}.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def last_words(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").strip().splitlines()[-6:])


def pause(since: float, most: float) -> None:
    """Between polls: short just after the last event, and longer as things stay quiet."""
    time.sleep(min(most, max(0.01, (time.monotonic() - since) / 10)))


def stop_on_sigterm() -> None:
    """As on Ctrl-C. A second one must not break off the tidying up."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Set, for a while, those that are not None."""
    given = {name: str(value) for name, value in values.items() if value is not None}
    before = {name: os.environ.get(name) for name in given}
    os.environ.update(given)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
