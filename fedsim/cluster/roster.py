"""A site's own identity, and the list of sites with which it masks its sums."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedsim.base import files
from fedsim.base.errors import InputError, listed
from fedsim.cluster.folder import MOST_SITES

IDENTITY = "identity.key"  # in a site's folder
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
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path} is missing or damaged. Restore it; or remove it and the roster, make another "
            "with `fedsim cluster check`, and have every site put the new key in its roster."
        )
    return key


def spelled(key: Ed25519PublicKey) -> str:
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
        texts = [spelled(key) for key in members.values()]
        if alike := [n for n, text in zip(members, texts, strict=True) if texts.count(text) > 1]:
            raise InputError(f"roster: {listed(alike)} have the same key. Each site has its own.")
        own = identity(folder).public_key()
        if members.get(own_name) != own:
            raise InputError(f"roster must have this site's own line: {own_name}: {spelled(own)}")
        return cls(members)

    @property
    def fingerprint(self) -> str:
        """What the operators compare with each other. The order of the lines doesn't count."""
        lines = {name: spelled(key) for name, key in self.members.items()}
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
