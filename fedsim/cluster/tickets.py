"""How an analyst gets a run at the server: she signs a wish, and is given a ticket.

This only keeps strangers from using the relay. Each site checks every request for itself.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import httpx
from cryptography.exceptions import InvalidSignature

from fedsim.aggregation.masks import digest
from fedsim.base.errors import InputError
from fedsim.cluster import flower
from fedsim.site.charter import Charter, Identity

ROUTE = "/fedsim/ticket"
MOST_BYTES = 1000  # of a wish
STRANGER = (
    "The server's charter has no such analyst. Send your card.yaml to the coordinator, who adds "
    "it with `fedsim cluster add`."
)
STALE = "The server has seen this wish before, or this machine's clock is over 5 minutes off."


def wish(name: str, identity: Identity) -> dict[str, Any]:
    said = [name, time.time(), secrets.token_hex(16)]
    return {"said": said, "signature": identity.sign(_signed(said)).hex()}


def ask(http: httpx.Client, name: str, identity: Identity) -> dict[str, Any]:
    response = http.post(ROUTE, json=wish(name, identity))
    if response.status_code == HTTPStatus.UNAUTHORIZED:
        raise InputError(STALE if response.text == STALE else STRANGER)
    return response.raise_for_status().json()


class Office:
    """`charter` gives the present one."""

    def __init__(self, control: flower.Control, charter: Callable[[], Charter]) -> None:
        self._control, self._charter = control, charter
        self._seen: dict[str, float] = {}

    def answer(self, body: bytes) -> tuple[HTTPStatus, str]:
        try:
            given = json.loads(body)
            name, when, nonce = said = given["said"]
            card = self._charter().analysts[name]
            card.verify(bytes.fromhex(given["signature"]), _signed(said))
            is_fresh = abs(when - time.time()) < flower.CLOCK_SECONDS and nonce not in self._seen
        except (ValueError, KeyError, TypeError, InvalidSignature, RecursionError):
            return HTTPStatus.UNAUTHORIZED, STRANGER
        if not is_fresh:
            return HTTPStatus.UNAUTHORIZED, STALE
        oldest = time.time() - flower.CLOCK_SECONDS
        self._seen = {key: then for key, then in self._seen.items() if then > oldest}
        self._seen[nonce] = when
        try:
            return HTTPStatus.OK, json.dumps(self._control.start_run())
        except flower.Unreachable:
            return HTTPStatus.BAD_GATEWAY, ""

    @contextmanager
    def listening(self) -> Iterator[int]:
        """On a port of loopback, to which the gateway passes wishes."""
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_POST(self) -> None:
                size = min(int(self.headers.get("Content-Length", 0)), MOST_BYTES)
                status, text = answer(self.rfile.read(size))
                self.send_response(status)
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_: Any) -> None:
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield server.server_port
            finally:
                server.shutdown()


def _signed(said: list[Any]) -> bytes:
    return digest("fedsim ticket", said)
