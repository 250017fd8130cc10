"""Flower's own `flower-supernode`, but it looks for messages more often during a run.

It would sleep for 3 s whenever none is waiting, which is after every reply, and has no setting.
"""

import time
from types import SimpleNamespace

from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode

from fedsim.cluster.flower import hasten_pulls
from fedsim.cluster.processes import pause

IDLE_SECONDS = 3  # its other sleeps wait for a reply


def main() -> None:
    began = busy = time.monotonic()

    def sleep(seconds: float) -> None:
        nonlocal began, busy
        now = time.monotonic()
        if seconds < IDLE_SECONDS:
            began, busy = (now if now > busy + 1 else began), now
        pause(began if seconds < IDLE_SECONDS else busy, seconds)

    vars(start_client_internal)["time"] = SimpleNamespace(sleep=sleep)
    hasten_pulls()
    flower_supernode()


if __name__ == "__main__":
    main()
