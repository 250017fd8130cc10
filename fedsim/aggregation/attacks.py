"""Simulated attacks: what a share of the clients do to their rows or their updates."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.settings import Positive, Probability
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.data.source import NO_LABEL


@dataclass(kw_only=True)
class Attack:
    share: Probability
    scale: Positive

    poisons: ClassVar[bool] = False  # whether it changes the attackers' rows

    def attackers(self, population: int, seed: int) -> np.ndarray:
        """The same clients in all rounds."""
        count = round(self.share * population)
        if self.share and not count:
            raise InputError(
                f"attack.share={self.share:g} is none of the {population:,} clients. Raise it."
            )
        return randomness.generator(seed, "attackers").permutation(population)[:count]

    def poisoned(self, rows: Rows, is_attacker: np.ndarray, schema: Schema) -> Rows:
        """A node's encoded training rows. `is_attacker` has a flag for each of its clients."""
        return rows

    def forged(self, update: np.ndarray, key: int) -> np.ndarray:
        """`key` seeds any draws."""
        return self.scale * update


def no_attack() -> None:
    return None


class SignFlip(Attack):
    def forged(self, update: np.ndarray, key: int) -> np.ndarray:
        return -self.scale * update


class RandomUpdates(Attack):
    def forged(self, update: np.ndarray, key: int) -> np.ndarray:
        return self.scale * np.random.default_rng(key).standard_normal(len(update), np.float32)


class LabelFlip(Attack):
    """Of K classes, class k becomes K − 1 − k."""

    poisons = True

    def poisoned(self, rows: Rows, is_attacker: np.ndarray, schema: Schema) -> Rows:
        if schema.classes is None:
            raise InputError("attack=label_flip needs classes. For a number, use attack=sign_flip.")
        flipped = (is_attacker[rows.owners] & (rows.y != NO_LABEL).T).T
        return replace(rows, y=np.where(flipped, len(schema.classes) - 1 - rows.y, rows.y))
