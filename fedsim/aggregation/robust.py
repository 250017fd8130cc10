"""Rules that take the place of the updates' mean, so that a few bad clients can't steer it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedsim.base.errors import InputError

Minority = Annotated[float, Field(ge=0, lt=0.5, strict=True)]


class Rule(ABC):
    def check(self, count: int) -> None:  # noqa: B027
        """Refuses settings under which it is only a mean of a round's `count` updates."""

    def is_mean_of(self, count: int) -> bool:
        """Whether so few updates leave it nothing to set aside."""
        return count < 3

    @abstractmethod
    def center(self, updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of finite updates, with a row for each client."""


def mean() -> None:
    """It needs no rule, as the nodes can add up their own clients' updates."""


class Median(Rule):
    """Of each coordinate (Yin et al. 2018)."""

    def center(self, updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.median(updates, axis=0)


@dataclass(kw_only=True)
class TrimmedMean(Rule):
    """Of each coordinate, without its lowest and its highest values (Yin et al. 2018)."""

    share: Minority

    def is_mean_of(self, count: int) -> bool:
        return bool(self.share) and not _count(self.share, count)

    def check(self, count: int) -> None:
        if self.is_mean_of(count):
            raise InputError(
                f"aggregate.share={self.share:g} cuts none of a round's {count:,} updates. "
                "Raise it, or use aggregate=median."
            )

    def center(self, updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        cut = _count(self.share, len(updates))
        return np.sort(updates, axis=0)[cut : len(updates) - cut].mean(axis=0)


@dataclass(kw_only=True)
class Krum(Rule):
    """The updates that lie closest to their n − f − 2 neighbours (Blanchard et al. 2017)."""

    share: Minority
    keep: Annotated[int, Field(ge=1, strict=True)]

    def is_mean_of(self, count: int) -> bool:
        return self.keep >= count

    def check(self, count: int) -> None:
        if self.keep >= max(count, 2):
            raise InputError(
                f"aggregate.keep={self.keep} keeps all of a round's {count:,} updates. Lower it."
            )

    def center(self, updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import pdist, squareform

        neighbours = max(1, len(updates) - _count(self.share, len(updates)) - 2)
        distances = np.sort(squareform(pdist(updates, "sqeuclidean")), axis=1)
        scores = distances[:, 1 : neighbours + 1].sum(axis=1)
        kept = np.argsort(scores, kind="stable")[: self.keep]
        return np.average(updates[kept], axis=0, weights=weights[kept])


def _count(share: float, clients: int) -> int:
    return int(share * clients + 1e-9)  # 0.29 · 100 is a hair under 29
