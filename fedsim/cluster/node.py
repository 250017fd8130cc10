"""`fedsim cluster node`: a site's process, which fetches requests and sends their replies."""

import os
from pathlib import Path

from flwr.app import RecordDict

from fedsim.base import console, files
from fedsim.base.processes import refuse_windows, stop_on_sigterm
from fedsim.cluster import flower, network
from fedsim.cluster.connection import Connection
from fedsim.site import terms
from fedsim.site.charter import unpinned
from fedsim.site.envelope import TURNED_AWAY, Reception, TurnedAway
from fedsim.site.settings import Site
from fedsim.site.worker import Worker

LOGIN = "node.key"  # in a site's folder


class Node:
    def __init__(self, site: Site) -> None:
        if site.charter is None:
            raise unpinned(site.folder)
        self._reception = Reception(site.folder, site.name, site.charter)
        self.worker = Worker(site)

    def answer(self, request: bytes) -> bytes:
        try:
            analyst, body, envelope = self._reception.open(request)
            content = _content(body)
        except TurnedAway as refusal:
            self.worker.note_turned_away(str(refusal))
            return TURNED_AWAY + str(refusal).encode()
        reply = self.worker.answer(flower.as_message(content), analyst)
        return envelope.seal_reply(
            flower.to_bytes(reply.error if reply.has_error() else reply.content)
        )


def _content(body: bytes) -> RecordDict:
    try:
        said = flower.from_bytes(body)
    except Exception:  # whatever Flower makes of bytes that are no message
        said = None
    if not isinstance(said, RecordDict):
        raise TurnedAway("A signed request was no message. Install the same fedsim on both sides.")
    return said


def serve(folder: Path, patience: float) -> None:
    refuse_windows("A node")
    site = Site.open(folder)
    network.check_expiry(folder)
    os.umask(0o077)
    stop_on_sigterm()
    with files.locked(folder / "lock", f"The node of {folder} is already running."):
        key, node = flower.read_login(folder / LOGIN), Node(site)
        console.say(f"Site {site.name} is connecting to {site.server}")
        for line in terms.standing(site, node.worker.holdings.ledger):
            console.say(line)
        for advice in site.advice():
            console.warn(advice)
        connection = Connection(site.server, patience)
        with network.client(site.server, folder) as http:
            connection.attend(flower.Mailbox(http, key, connection.retry), node.answer)
