"""A site's identity, the roster of sites that it masks with, and the keys that it shares."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedsim.aggregation.masks import derive, digest
from fedsim.base import files
from fedsim.base.errors import InputError, listed

# -- The identity and the roster.

IDENTITY = "identity.key"  # in a site's folder
MOST_SITES = 200
FEWEST_SITES = 3  # of two, each could subtract its own sum from the total


def identity(folder: Path, create: bool = False) -> Ed25519PrivateKey:
    """The site makes it itself, so that whoever made the bundle has never seen it."""
    path = folder / IDENTITY
    if create and not path.exists():
        form = (keys.Encoding.PEM, keys.PrivateFormat.PKCS8, keys.NoEncryption())
        with files.replacing(path) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_bytes(Ed25519PrivateKey.generate().private_bytes(*form))
    try:
        key = keys.load_pem_private_key(path.read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path} is missing or damaged. Restore it; or remove it and the roster, make another "
            "with `fedsim cluster check`, and have every site put the new key in its roster."
        )
    return key


def spelled_key(key: Ed25519PublicKey) -> str:
    """As it stands in a roster."""
    return key.public_bytes(keys.Encoding.OpenSSH, keys.PublicFormat.OpenSSH).decode()


@dataclass(frozen=True)
class Roster:
    members: dict[str, Ed25519PublicKey]  # by the site's name

    @classmethod
    def read(cls, stored: object, own_name: str, folder: Path) -> "Roster":
        """From the value in the site.yaml of the site with that name and folder."""
        if not isinstance(stored, dict) or not FEWEST_SITES <= len(stored) <= MOST_SITES:
            raise InputError(
                f"roster must be null, or list from {FEWEST_SITES} to {MOST_SITES} sites, each as "
                "`NAME: KEY`. `fedsim cluster check` shows a site's own line."
            )
        members = {str(name): _public_key(name, text) for name, text in stored.items()}
        texts = [spelled_key(key) for key in members.values()]
        if alike := [n for n, text in zip(members, texts, strict=True) if texts.count(text) > 1]:
            raise InputError(f"roster: {listed(alike)} have the same key. Each site has its own.")
        own = identity(folder).public_key()
        if members.get(own_name) != own:
            raise InputError(
                f"roster must have this site's own line: {own_name}: {spelled_key(own)}"
            )
        return cls(members)

    @property
    def fingerprint(self) -> str:
        """What the operators compare with each other. The order of the lines doesn't count."""
        lines = {name: spelled_key(key) for name, key in self.members.items()}
        return hashlib.sha256(json.dumps(lines, sort_keys=True).encode()).hexdigest()


def _public_key(name: object, text: object) -> Ed25519PublicKey:
    try:
        key = keys.load_ssh_public_key(str(text).encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"roster.{name} is no key. Copy the whole line that `fedsim cluster check` shows at "
            "that site, from ssh-ed25519 on."
        )
    return key


# -- Key agreement.
#
# Its X25519 key is never stored. A restarted node has another, and so can't use a mask twice.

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
