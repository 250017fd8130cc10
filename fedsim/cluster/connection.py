"""What a SuperNode tells its node about the connection, and what the node makes of it."""

import os
import time
from enum import Enum
from pathlib import Path

from fedsim.base import console

NEWS_FILE = "FEDSIM_NEWS"  # the variable that names the file by which the news travels
HEARTBEAT_SECONDS = 10  # the least that Flower allows
PLACE_SECONDS = 2 * HEARTBEAT_SECONDS + 5  # a node that vanished keeps its place for less than this
QUIET_SECONDS = 30  # before the operator is told that the server is out of reach


class News(Enum):
    CONNECTED = "connected"
    LOST = "lost"  # the network failed
    REFUSED = "refused"  # the server answered, and did not let the node in
    UNTRUSTED = "untrusted"  # what answered did not have the cluster's certificate


def tell(news: News, reason: str = "") -> None:
    with Path(os.environ[NEWS_FILE]).open("a", encoding="utf-8") as file:
        file.write(f"{news.value} {' '.join(reason.split())}\n")


class Connection:
    """It outlasts the SuperNodes, keeps the operator informed, and times the server's refusals."""

    def __init__(self, server: str, path: Path) -> None:
        self.path, self._server = path, server
        self._up = self._ever_up = self._warned = False
        self._began = self._excused_until = time.monotonic()
        self._refusals: tuple[float, float] | None = None  # the first and the latest in a row
        self._read, self._reason = 0, "no answer"

    def begin(self) -> None:
        """Before a SuperNode starts."""
        self.path.write_bytes(b"")
        self._read = 0

    def follow(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._read += len(line)
            word, _, reason = line.decode().rstrip().partition(" ")
            self._hear(News(word), reason)
        if not (self._ever_up or self._warned) and time.monotonic() > self._began + QUIET_SECONDS:
            self._warned = True
            console.warn(
                f"{self._server} has not let this node in yet ({self._reason}). Is the server "
                "running, and its port open? Trying on."
            )

    def end(self) -> None:
        """After a SuperNode has ended."""
        self.follow()
        if self._up:
            self._hear(News.LOST, "the SuperNode ended")
        elif not self._read:  # it could not even start, which no network explains
            self._hear(News.REFUSED, "the SuperNode ended; see supernode.log")

    def refused_for(self, seconds: float) -> bool:
        return self._refusals is not None and self._refusals[1] - self._refusals[0] >= seconds

    def _hear(self, news: News, reason: str) -> None:
        now, self._reason = time.monotonic(), reason
        # A certificate that was good before is not the fault: something else answers in its place.
        if news is News.REFUSED or (news is News.UNTRUSTED and not self._ever_up):
            if now >= self._excused_until:
                self._refusals = (self._refusals[0] if self._refusals else now), now
            return
        self._refusals = None
        if news is News.CONNECTED:
            if not self._up:
                console.say("Connected again." if self._ever_up else "Connected. Waiting for runs.")
            self._up = self._ever_up = True
            return
        if self._up:
            console.warn(f"The connection to {self._server} was lost ({reason}). Connecting again.")
        # The server may still hold this node's place, and refuse it for that alone.
        self._up, self._excused_until = False, now + PLACE_SECONDS
