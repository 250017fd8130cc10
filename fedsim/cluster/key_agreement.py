"""The keys that a site shares with each other site of its roster.

Its X25519 key is never stored. A restarted node has another, and so can't use a mask twice.
"""

import json

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedsim.aggregation.masks import derive, digest
from fedsim.base.errors import InputError, listed
from fedsim.cluster.roster import Roster

Entry = dict[str, str]  # a site's name and roster, its public key, and its signature of them


class KeyLost(Exception):
    """The request is for a key that went when the node was restarted."""


class KeyAgreement:
    def __init__(
        self, name: str, identity: Ed25519PrivateKey, roster: Roster, session: str
    ) -> None:
        self._name, self._roster, self._session = name, roster, session
        self._fingerprint = roster.fingerprint
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw().hex()
        self.entry = {"site": name, "roster": self._fingerprint, "key": public}
        self.entry["signature"] = identity.sign(self._signed(name, public)).hex()
        self._agreed: str | None = None

    def agree(self, entries: str) -> None:
        """On all the sites' entries, as JSON. It sets the keys `earlier` and `later`."""
        if entries == self._agreed:
            return
        keys = self._verified(json.loads(entries))
        if keys[self._name] != self.entry["key"]:
            raise KeyLost
        shared = {site: self._shared(site, keys) for site in sorted(keys) if site != self._name}
        self.earlier = [key for site, key in shared.items() if site < self._name]
        self.later = [key for site, key in shared.items() if site > self._name]
        self._agreed = entries

    def _verified(self, entries: list[Entry]) -> dict[str, str]:
        members = self._roster.members
        if sorted(entry["site"] for entry in entries) != sorted(members):
            raise InputError(f"A secure sum must be over its whole roster: {listed(members)}.")
        for entry in entries:
            site = entry["site"]
            if entry["roster"] != self._fingerprint:
                raise InputError(
                    f"Its roster is not that of {site}. Their operators should compare the "
                    "fingerprints that `fedsim cluster check` shows, and mend the wrong one."
                )
            try:
                signature = bytes.fromhex(entry["signature"])
                members[site].verify(signature, self._signed(site, entry["key"]))
            except (InvalidSignature, ValueError):
                raise InputError(
                    f"The key that the server gives for {site} was not signed by that site. "
                    "It was changed on the way, so tell the operators of both."
                ) from None
        return {entry["site"]: entry["key"] for entry in entries}

    def _signed(self, site: str, key: str) -> bytes:
        return digest("fedsim secure sums", self._fingerprint, self._session, site, key)

    def _shared(self, site: str, keys: dict[str, str]) -> bytes:
        secret = self._private.exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(keys[site]))
        )
        return derive(secret, "pair", keys, sorted([site, self._name]))
