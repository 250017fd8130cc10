"""A request that an analyst signs for one site, and its reply. The relay can read neither.

    request   the header's length, the header, her signature, and the encrypted body
    reply     SEALED, a nonce and the encrypted body; or TURNED_AWAY and the reason

The header names her, the site, the charter, her connection, a serial and an expiry. The bodies are
encrypted with AES-256-GCM, under keys that follow from the header and the two members' cards.
"""

import hashlib
import json
import os
import time
from pathlib import Path

import pydantic
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel, Field, FiniteFloat

from fedsim.aggregation.masks import derive, digest
from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.site.charter import NAME, Card, Charter, Identity

SERIALS = "serials.json"  # in a site's folder
SEALED, TURNED_AWAY = b"\1", b"\0"
LENGTH, SIGNATURE, NONCE = 2, 64, 12  # bytes


class Header(BaseModel, extra="forbid"):
    analyst: str = Field(pattern=NAME)
    site: str
    charter: str  # its fingerprint
    connection: str = Field(pattern="^[0-9a-f]{32}$")
    serial: int  # it rises with each request of the connection
    expires: FiniteFloat


class TurnedAway(Exception):
    """The site has not read the request. Anyone may read why."""


class Envelope:
    """One request and its reply, at either end."""

    def __init__(self, header: bytes, own: Identity, other: Card) -> None:
        self._header, self._own, shared = header, own, own.shared_with(other)
        self._ciphers = {way: AESGCM(derive(shared, way, header)) for way in ("request", "reply")}

    def seal_request(self, body: bytes) -> bytes:
        header, hidden = self._header, self._encrypted("request", body)
        signature = self._own.sign(_signed(header, hidden))
        return b"".join([len(header).to_bytes(LENGTH), header, signature, hidden])

    def seal_reply(self, body: bytes) -> bytes:
        return SEALED + self._encrypted("reply", body)

    def open_reply(self, reply: bytes) -> bytes:
        if reply[:1] == TURNED_AWAY:
            raise TurnedAway(reply[1:].decode(errors="replace"))
        return self.decrypted("reply", reply[1:])

    def decrypted(self, way: str, hidden: bytes) -> bytes:
        return self._ciphers[way].decrypt(hidden[:NONCE], hidden[NONCE:], None)

    def _encrypted(self, way: str, body: bytes) -> bytes:
        nonce = os.urandom(NONCE)
        return nonce + self._ciphers[way].encrypt(nonce, body, None)


class Reception:
    """A site's end. It reads a request only if an analyst of its charter made it, and only once."""

    def __init__(self, folder: Path, name: str, charter: Charter) -> None:
        self._name, self._charter, self._identity = name, charter, Identity(folder)
        self._path = folder / SERIALS
        self._latest: dict[str, tuple[int, float]] = {}  # by connection: a serial, and an expiry
        if self._path.exists():
            self._latest = self._stored()

    def open(self, request: bytes) -> tuple[str, bytes, Envelope]:
        """Her name, the body, and the envelope for the reply."""
        end = LENGTH + int.from_bytes(request[:LENGTH])
        text, signature = request[LENGTH:end], request[end : end + SIGNATURE]
        hidden = request[end + SIGNATURE :]
        try:
            header = Header.model_validate_json(text)
            card = self._charter.analysts[header.analyst]
            card.verify(signature, _signed(text, hidden))
        except (pydantic.ValidationError, KeyError, InvalidSignature):
            raise TurnedAway(
                "The request was not signed by an analyst of its charter. If the charter has "
                "changed, its operator must pin that with `fedsim cluster trust`, and restart."
            ) from None
        self._check(header)
        envelope = Envelope(text, self._identity, card)
        try:
            return header.analyst, envelope.decrypted("request", hidden), envelope
        except (InvalidTag, ValueError):
            raise TurnedAway(f"A request of {header.analyst} can't be decrypted.") from None

    def _check(self, header: Header) -> None:
        now, whose = time.time(), f"A request of {header.analyst}"
        if header.site != self._name:
            raise TurnedAway(f"{whose} was meant for another site.")
        if header.charter != self._charter.fingerprint:
            raise TurnedAway(
                f"{whose} is under another charter than the site's. Compare the fingerprints, and "
                "have whoever is behind pin the new one with `fedsim cluster trust`."
            )
        if header.expires < now:
            raise TurnedAway(f"{whose} has expired. Check the clocks of both machines.")
        connection = f"{header.analyst} {header.connection}"
        serial, expires = self._latest.get(connection, (-1, 0.0))
        if header.serial <= serial:
            raise TurnedAway(f"{whose} was sent before, and is answered only once.")
        # A connection is forgotten only once all its requests have expired.
        latest = {name: kept for name, kept in self._latest.items() if kept[1] >= now}
        self._latest = latest | {connection: (header.serial, max(expires, header.expires))}
        files.write_text(self._path, json.dumps({"format": files.FORMAT, "latest": self._latest}))

    def _stored(self) -> dict[str, tuple[int, float]]:
        try:
            stored = json.loads(self._path.read_bytes())
            files.check_format(stored, self._path)
            return {name: (int(n), float(until)) for name, (n, until) in stored["latest"].items()}
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{self._path} is damaged, so old requests could be answered again. Wait for a "
                "day, in which they expire, and remove it."
            ) from None


def _signed(header: bytes, hidden: bytes) -> bytes:
    return digest("fedsim request", header, hashlib.sha256(hidden).digest())
