"""An analyst's folder, and her line to the sites, over which every request goes in an envelope."""

import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from flwr.app import Error, RecordDict

from fedsim.base import files, settings
from fedsim.base.errors import InputError
from fedsim.cluster import flower, network, tickets
from fedsim.cluster.connection import NETWORK_FAULTS, beating, is_outage
from fedsim.protocol.messages import ErrorCode
from fedsim.site.charter import Charter, Identity, unpinned
from fedsim.site.envelope import Envelope, Header, TurnedAway

FILE = "analyst.yaml"  # in her folder
LOOK_SECONDS = 1.0  # between looks at who is online
RETRY_SECONDS = 10  # for which a call is made again while the network fails
GRACE_SECONDS = 3600  # for which a request outlasts its deadline, as clocks differ
LONGEST_SECONDS = 23 * 3600  # so that every request expires within a day

Online = dict[str, tuple[int, str]]  # by site: its node, and since when that is there
Arrival = RecordDict | Error | None  # None is a reply that is on its way


@dataclass(frozen=True, kw_only=True)
class Analyst:
    folder: Path
    name: settings.Name
    server: str
    charter: Any

    @classmethod
    def open(cls, folder: Path) -> "Analyst":
        if not (folder / FILE).is_file():
            raise InputError(
                f"runtime.cluster={folder} is no analyst's folder. Make one with `fedsim cluster "
                "join NAME --invitation FILE --analyst`, have its card added to the charter, pin "
                "that, and give runtime.cluster=NAME."
            )
        stored = files.read_yaml(folder / FILE)
        if (charter := Charter.pinned(folder, str(stored.get("name")))) is None:
            raise unpinned(folder)
        return cls(
            **settings.arguments("", stored | {"folder": folder, "charter": charter}, cls)[0]
        )

    @contextmanager
    def connected(self, ticket: dict[str, Any] | None = None) -> Iterator["Link"]:
        """Without a ticket, she asks the server for one."""
        network.check_expiry(self.folder)
        identity = Identity(self.folder)
        with network.client(self.server, self.folder) as http:
            try:
                ticket = ticket or tickets.ask(http, self.name, identity)
            except NETWORK_FAULTS as error:
                raise network.unreachable(self.server, error) from None
            relay = flower.Relay(http, ticket, _retry)
            try:
                with beating(relay.beat):
                    yield Link(relay, self.name, identity, self.charter)
            finally:
                http.timeout = 2  # the server may be what has failed
                relay.end()


class Link:
    def __init__(
        self, relay: flower.Relay, name: str, identity: Identity, charter: Charter
    ) -> None:
        self.id = secrets.token_hex(16)
        self.keys: dict[frozenset[str], dict[str, RecordDict]] = {}  # for masks, by the sites
        self.known_to_differ: set[frozenset[str]] = set()  # sites of which none is another's copy
        self._relay, self._name, self._identity, self._charter = relay, name, identity, charter
        self._serials, self._envelopes = count(), dict[str, Envelope]()
        self._online: Online = {}
        self._next_look = 0.0

    def online(self) -> Online:
        if time.monotonic() >= self._next_look:
            self._online = {
                s: n for s, n in self._relay.online().items() if s in self._charter.sites
            }
            self._next_look = time.monotonic() + LOOK_SECONDS
        return self._online

    def push(self, contents: dict[str, RecordDict], seconds: float) -> dict[str, str]:
        """To sites that were online at the latest look. It gives the requests' ids."""
        envelopes = {site: self._envelope(site, seconds) for site in contents}
        requests = {
            self._online[site][0]: envelope.seal_request(flower.to_bytes(contents[site]))
            for site, envelope in envelopes.items()
        }
        ids = dict(zip(contents, self._relay.push(requests, seconds), strict=True))
        self._envelopes |= {ids[site]: envelope for site, envelope in envelopes.items()}
        return ids

    def pull(self, ids: Collection[str]) -> dict[str, Arrival]:
        """What has come, by its request's id. The other requests are given up."""
        self._envelopes = {name: self._envelopes[name] for name in ids}
        return {name: self._opened(name, reply) for name, reply in self._relay.pull(ids).items()}

    def _envelope(self, site: str, seconds: float) -> Envelope:
        header = Header(
            analyst=self._name,
            site=site,
            charter=self._charter.fingerprint,
            connection=self.id,
            serial=next(self._serials),
            expires=time.time() + min(seconds, LONGEST_SECONDS) + GRACE_SECONDS,
        )
        text = header.model_dump_json().encode()
        return Envelope(text, self._identity, self._charter.sites[site])

    def _opened(self, name: str, reply: bytes | flower.Lost | None) -> Arrival:
        if reply is None:
            return None
        if isinstance(reply, flower.Lost):
            return Error(int(ErrorCode.ABSENT))
        try:
            return flower.from_bytes(self._envelopes[name].open_reply(reply))
        except TurnedAway as refusal:
            return Error(int(ErrorCode.REFUSED), str(refusal))
        except Exception:  # it is not the site's, or no message
            return Error(int(ErrorCode.MALFORMED))


def _retry(call: Callable[[Any], Any], request: Any) -> Any:
    """A call that stalls is made again too, however long that took."""
    last = None
    while True:
        try:
            return call(request)
        except NETWORK_FAULTS as error:
            last = last or time.monotonic() + RETRY_SECONDS
            if not is_outage(error) or time.monotonic() > last:
                raise flower.Unreachable(str(error)) from None
            time.sleep(0.2)
