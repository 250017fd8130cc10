"""Who belongs to a study: each member's own key, its public card, and the charter of all cards."""

import hashlib
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
import yaml
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import BaseModel, Field

from fedsim.aggregation.masks import derive
from fedsim.base import files
from fedsim.base.errors import InputError, listed

IDENTITY, CARD, CHARTER = "identity.key", "card.yaml", "charter.yaml"  # in a member's folder
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$"
MOST_SITES = 200
FEWEST_SITES = 3  # for secure sums: of two, each could subtract its own sum from the total
MOST_BYTES = 2**20  # of a card, a charter or an invitation

PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Identity:
    """A member's secret. It is made in the member's folder, and never leaves it."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        path = folder / IDENTITY
        if create and not path.exists():
            form = (keys.Encoding.PEM, keys.PrivateFormat.PKCS8, keys.NoEncryption())
            files.write_secret(path, Ed25519PrivateKey.generate().private_bytes(*form))
        try:
            key = keys.load_pem_private_key(path.read_bytes(), None)
        except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{path} is missing or damaged. Restore it; or remove it, run `fedsim cluster "
                "join` again, and have the new card put in the charter."
            )
        self._key, self.sign = key, key.sign
        self._exchange = X25519PrivateKey.from_private_bytes(self.secret("exchange"))

    def secret(self, purpose: str) -> bytes:
        return derive(self._key.private_bytes_raw(), purpose)

    def shared_with(self, card: "Card") -> bytes:
        return self._exchange.exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(card.exchange))
        )

    @property
    def public(self) -> dict[str, str]:
        """As a card has them."""
        pair: dict[str, Ed25519PrivateKey | X25519PrivateKey]
        pair = {"identity": self._key, "exchange": self._exchange}
        return {use: key.public_key().public_bytes_raw().hex() for use, key in pair.items()}


class Paper(BaseModel, extra="forbid", frozen=True):
    """A small public file that members send each other."""

    @classmethod
    def read(cls, path: Path) -> Self:
        kind = cls.__name__.lower()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give the path of the {kind}.")
        try:
            stored = yaml.safe_load(path.read_bytes()) if path.stat().st_size < MOST_BYTES else None
            if isinstance(stored, dict):
                files.check_format(stored, path)
            return cls.model_validate(stored)
        except (yaml.YAMLError, pydantic.ValidationError, RecursionError):
            raise InputError(
                f"{path} is no {kind}, or was changed on its way. Ask for the {kind} again."
            ) from None

    def write(self, path: Path) -> None:
        stored = {"format": files.FORMAT} | self.model_dump(mode="json", exclude_none=True)
        files.write_text(path, yaml.safe_dump(stored, sort_keys=False, width=1000))


class Card(Paper, frozen=True):
    name: Annotated[str, Field(pattern=NAME)]
    role: Literal["site", "analyst"]
    identity: PublicKey  # Ed25519, which checks its signatures
    exchange: PublicKey  # X25519, with which messages for it are encrypted
    login: str | None = None  # a site's key at the SuperLink

    def verify(self, signature: bytes, signed: bytes) -> None:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.identity)).verify(signature, signed)


class Charter(Paper, frozen=True):
    members: list[Card]

    @classmethod
    def read(cls, path: Path) -> Self:
        return super().read(path).checked()

    @classmethod
    def pinned(cls, folder: Path, name: str) -> Self | None:
        """By the member with that folder and name."""
        return cls.read(folder / CHARTER).with_own(folder, name) if is_pinned(folder) else None

    def checked(self) -> Self:
        if len(self.sites) > MOST_SITES:
            raise InputError(
                f"A study can have up to {MOST_SITES} sites. A site can host many clients."
            )
        marks = [(card.name.lower(), card.identity, card.login) for card in self.members]
        counts = Counter[str | None](mark for each in marks for mark in each if mark)
        pairs = zip(self.members, marks, strict=True)
        if alike := [card.name for card, own in pairs if any(counts[mark] > 1 for mark in own)]:
            raise InputError(
                f"These members share a name or a key: {listed(alike)}. Each must join in a "
                "folder of its own, with a name of its own."
            )
        return self

    def with_own(self, folder: Path, name: str) -> Self:
        card = (self.sites | self.analysts).get(name)
        own = Identity(folder).public
        if card is None or (card.identity, card.exchange) != (own["identity"], own["exchange"]):
            raise InputError(
                f"The charter lacks the card of {name}, or has another. Send {folder / CARD} to "
                "the coordinator, and pin the new charter with `fedsim cluster trust`."
            )
        return self

    @cached_property
    def sites(self) -> dict[str, Card]:
        return {card.name: card for card in self.members if card.role == "site"}

    @cached_property
    def analysts(self) -> dict[str, Card]:
        return {card.name: card for card in self.members if card.role == "analyst"}

    @cached_property
    def fingerprint(self) -> str:
        """What the members compare with each other. The order of the cards doesn't count."""
        cards = {card.name: card.model_dump() for card in self.members}
        text = hashlib.sha256(json.dumps(cards, sort_keys=True).encode()).hexdigest()
        return " ".join(text[at : at + 4] for at in range(0, len(text), 4))


def is_pinned(folder: Path) -> bool:
    return (folder / CHARTER).exists()


def unpinned(folder: Path) -> InputError:
    return InputError(
        f"{folder} has pinned no charter. Send {folder / CARD} to the coordinator, who sends the "
        "charter back, and pin that with `fedsim cluster trust`."
    )
