"""A throw-away cluster on loopback, whose sites each take a share of the run's own data."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from fedsim.base import files
from fedsim.base.errors import InputError, RunError
from fedsim.cluster import roster
from fedsim.cluster.folder import Cluster, initialise
from fedsim.cluster.processes import free_port, last_words, running
from fedsim.cluster.server import superlink

MOST_SITES = 16  # each is two processes


@contextmanager
def throw_away(count: int, secure: bool) -> Iterator[tuple[Cluster, Callable[[], None]]]:
    """Also gives a function that raises if a node has ended."""
    if count > MOST_SITES:
        raise InputError(f"A throw-away cluster has up to {MOST_SITES} nodes, not {count:,}.")
    if secure and count < roster.FEWEST_SITES:
        raise InputError(
            f"Secure sums need {roster.FEWEST_SITES} sites or more, as each of two could subtract "
            f"its own sum from the total. Use runtime.nodes={roster.FEWEST_SITES}."
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        sites, port = [f"site{number + 1}" for number in range(count)], free_port()
        # Only this machine can reach loopback, so there is no gateway, and its port is unused.
        cluster = initialise(folder, "127.0.0.1:1", sites, port)
        stack.enter_context(superlink(cluster))
        nodes, pinned = {}, _roster(cluster) if secure else None
        for index, site in enumerate(sites):
            bundle = cluster.bundle(site)
            chosen: dict[str, object] = {"server": f"127.0.0.1:{port}", "rehearsal": [index, count]}
            chosen |= {"format": files.FORMAT, "allow_rows": True, "allow_scores": True}
            chosen |= {"roster": pinned, "min_cell": None}
            stored = files.read_yaml(bundle / "site.yaml") | chosen
            files.write_text(bundle / "site.yaml", yaml.safe_dump(stored))
            command = [sys.executable, "-m", "fedsim", "cluster", "node", bundle]
            nodes[bundle / "node.log"] = stack.enter_context(running(command, bundle / "node.log"))
        for node in nodes.values():
            stack.callback(node.terminate)  # all at once, before any is waited for

        def check() -> None:
            for log, node in nodes.items():
                if node.poll() is not None:
                    raise RunError(f"A node of the throw-away cluster ended:\n{last_words(log)}")

        try:
            yield cluster, check
        except RunError as error:  # the logs are about to go
            failed = [log for log in nodes if "Traceback" in log.read_text(errors="replace")]
            if not failed:
                raise
            raise RunError(f"{error}\n{last_words(failed[0])}") from None


def _roster(cluster: Cluster) -> dict[str, str]:
    keys = {site: roster.identity(cluster.bundle(site), create=True) for site in cluster.sites}
    return {site: roster.spelled(key.public_key()) for site, key in keys.items()}
