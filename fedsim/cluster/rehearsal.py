"""A throw-away cluster on loopback, whose sites each take a share of the run's own data."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from fedsim.base import files
from fedsim.base.errors import InputError, RunError
from fedsim.base.processes import free_port, last_words, refuse_windows, running
from fedsim.cluster import joining, server
from fedsim.cluster.analyst import Analyst, Link
from fedsim.cluster.folder import INVITATION, Invitation, add_members, initialise
from fedsim.site.charter import CARD, CHARTER, FEWEST_SITES
from fedsim.site.settings import FORMAT

MOST_SITES = 16  # each is a process
ALLOWING_ALL: dict[str, object] = {"secure": False, "budget": None, "data": {}, "modules": []}
ALLOWING_ALL |= {"allow_rows": True, "allow_scores": True, "min_cell": None, "methods": None}


@contextmanager
def throw_away(count: int, secure: bool) -> Iterator[tuple[Link, list[str], Callable[[], None]]]:
    """Gives the link, the sites, and a function that raises if a node has ended."""
    refuse_windows("A throw-away cluster")
    if count > MOST_SITES:
        raise InputError(f"A throw-away cluster has up to {MOST_SITES} nodes, not {count:,}.")
    if secure and count < FEWEST_SITES:
        raise InputError(
            f"Secure sums need {FEWEST_SITES} sites or more, as each of two could subtract "
            f"its own sum from the total. Use runtime.nodes={FEWEST_SITES}."
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        sites, port = [f"site{number + 1}" for number in range(count)], free_port()
        # Only this machine can reach loopback, so there is no gateway, and its port is unused.
        cluster = initialise(folder / "server", "127.0.0.1:1", port)
        invitation = Invitation.read(cluster.folder / INVITATION)
        invitation = invitation.model_copy(update={"server": f"127.0.0.1:{port}"})
        members = [folder / name for name in (*sites, "analyst")]
        for member in members:
            joining.join(member, invitation, is_analyst=member.name == "analyst")
        charter = add_members(cluster.folder, [member / CARD for member in members])
        for member in members:
            charter.write(member / CHARTER)
        control = stack.enter_context(server.superlink(cluster))[1]
        control.register({name: str(card.login) for name, card in charter.sites.items()})
        nodes = {}
        for index, site in enumerate(members[:-1]):
            own = {"name": site.name, "server": invitation.server, "rehearsal": [index, count]}
            files.write_text(
                site / "site.yaml", yaml.safe_dump({"format": FORMAT} | own | ALLOWING_ALL)
            )
            command = [sys.executable, "-m", "fedsim", "cluster", "node", site]
            nodes[site / "node.log"] = stack.enter_context(running(command, site / "node.log"))
        for node in nodes.values():
            stack.callback(node.terminate)  # all at once, before any is waited for

        def check() -> None:
            for log, node in nodes.items():
                if node.poll() is not None:
                    raise RunError(f"A node of the throw-away cluster ended:\n{last_words(log)}")

        link = stack.enter_context(Analyst.open(members[-1]).connected(control.start_run()))
        try:
            yield link, sites, check
        except RunError as error:  # the logs are about to go
            failed = [log for log in nodes if "Traceback" in log.read_text(errors="replace")]
            if not failed:
                raise
            raise RunError(f"{error}\n{last_words(failed[0])}") from None
