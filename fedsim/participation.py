"""Who takes part in a round: clients, or for dp_sgd, rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.randomness import Keyed
from fedsim.base.settings import Count, Fraction

Schedule = Callable[[int], np.ndarray]  # from a round, counted from 1, to members in order


@dataclass(kw_only=True)
class Participation(ABC):
    dropout: Fraction

    @abstractmethod
    def schedule(self, count: int, population: int, keyed: Keyed) -> Schedule:
        """For `count` members of the population: all clients, or the rows of one site."""

    def size(self, population: int) -> int:
        """The number asked for in a round."""
        return population

    def period(self, population: int) -> int:
        """The number of rounds in which each takes part about once."""
        return -(-population // self.size(population))

    def mean_size(self, population: int) -> float:
        return self.size(population)

    def present(self, cohort: np.ndarray, seed: int, round_: int, attempt: int = 0) -> np.ndarray:
        """Those of a cohort that don't drop out."""
        if not self.dropout:
            return cohort
        keys = randomness.client_keys(seed, f"dropout {attempt}", round_, cohort)
        return cohort[randomness.uniform(keys) >= self.dropout]


@dataclass(kw_only=True)
class All(Participation):
    def schedule(self, count: int, population: int, keyed: Keyed) -> Schedule:
        everyone = np.arange(count)
        return lambda round_: everyone


@dataclass(kw_only=True)
class Partial(Participation):
    per_round: Count | None

    def size(self, population: int) -> int:
        if self.per_round is None:
            return max(1, population // 10)
        if self.per_round > population:
            raise InputError(
                f"participation.per_round={self.per_round} is more than the {population:,} "
                "that there are to choose from. Lower it, or use participation=all."
            )
        return self.per_round


@dataclass(kw_only=True)
class Drawn(Partial):
    """A fresh draw in every round, at a cost that doesn't grow with the population."""

    @abstractmethod
    def draw_size(self, count: int, rate: float, rng: np.random.Generator) -> int: ...

    def schedule(self, count: int, population: int, keyed: Keyed) -> Schedule:
        rate = self.size(population) / population

        def cohort(round_: int) -> np.ndarray:
            rng = keyed("cohort", round_)
            return np.sort(rng.choice(count, self.draw_size(count, rate, rng), replace=False))

        return cohort


@dataclass(kw_only=True)
class Uniform(Drawn):
    def draw_size(self, count: int, rate: float, rng: np.random.Generator) -> int:
        # A site's share of a batch of rows is seldom whole, so it is rounded at random.
        return int(round(count * rate, 6) + rng.random())


@dataclass(kw_only=True)
class Poisson(Drawn):
    def draw_size(self, count: int, rate: float, rng: np.random.Generator) -> int:
        return int(rng.binomial(count, rate))


@dataclass(kw_only=True)
class Binned(Partial):
    """Each member is in one bin for good, and the bins take turns."""

    @abstractmethod
    def bins(self, count: int, period: int, rng: np.random.Generator) -> np.ndarray: ...

    def mean_size(self, population: int) -> float:
        return population / self.period(population)

    def schedule(self, count: int, population: int, keyed: Keyed) -> Schedule:
        period = self.period(population)
        bins = self.bins(count, period, keyed("bins"))
        order = np.argsort(bins, kind="stable")
        bins = bins[order]

        def cohort(round_: int) -> np.ndarray:
            turn = (round_ - 1) % period
            return order[slice(*np.searchsorted(bins, [turn, turn + 1]))]

        return cohort


@dataclass(kw_only=True)
class Cyclic(Binned):
    def bins(self, count: int, period: int, rng: np.random.Generator) -> np.ndarray:
        return (rng.permutation(count) + rng.integers(period)) % period


@dataclass(kw_only=True)
class BallsInBins(Binned):
    def bins(self, count: int, period: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(period, size=count)


@dataclass(kw_only=True)
class CyclicPoisson(Partial):
    """Fixed groups take turns, and each member of the round's group joins by its own coin."""

    def period(self, population: int) -> int:
        """The most groups that still give `per_round` on average."""
        return population // self.size(population)

    def schedule(self, count: int, population: int, keyed: Keyed) -> Schedule:
        groups = self.period(population)
        rate = groups * self.size(population) / population
        turns = Cyclic(dropout=0, per_round=1).schedule(count, groups, keyed)

        def cohort(round_: int) -> np.ndarray:
            group = turns(round_)
            return group[keyed("cohort", round_).random(len(group)) < rate]

        return cohort


@dataclass(kw_only=True)
class PlannedPoisson(CyclicPoisson):
    """With the number of groups that a privacy plan chose."""

    groups: int

    def period(self, population: int) -> int:
        if not 1 <= self.groups <= super().period(population):
            raise InputError("The privacy plan's groups are too small for participation.per_round.")
        return self.groups


@dataclass(kw_only=True)
class Auto(Cyclic):
    """Cyclic, unless `privacy=auto` makes a plan that draws in secret."""


def auto(*, dropout: Fraction, per_round: Count | None) -> Participation:
    """Without a number, everyone takes part: that has the least noise, and suits any method."""
    return All(dropout=dropout) if per_round is None else Auto(dropout=dropout, per_round=per_round)
