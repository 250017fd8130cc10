"""Which clients take part in a round."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from fedsim import randomness
from fedsim.errors import InputError
from fedsim.settings import Count, Fraction


@dataclass(kw_only=True)
class Participation(ABC):
    dropout: Fraction

    @abstractmethod
    def cohort(self, population: int, round_: int, rng: np.random.Generator) -> np.ndarray:
        """The clients asked in a round, in ascending order. The first round is 1."""

    def size(self, population: int) -> int:
        """The number of clients asked in a typical round."""
        return population

    def present(self, cohort: np.ndarray, seed: int, round_: int, attempt: int = 0) -> np.ndarray:
        """Those of a cohort that don't drop out."""
        if not self.dropout:
            return cohort
        keys = randomness.client_keys(seed, f"dropout {attempt}", round_, cohort)
        return cohort[randomness.uniform(keys) >= self.dropout]


@dataclass(kw_only=True)
class All(Participation):
    def cohort(self, population: int, round_: int, rng: np.random.Generator) -> np.ndarray:
        return np.arange(population)


@dataclass(kw_only=True)
class Partial(Participation):
    per_round: Count | None

    def size(self, population: int) -> int:
        if self.per_round is None:
            return max(1, population // 10)
        if self.per_round > population:
            raise InputError(
                f"participation.per_round={self.per_round} is more than the {population:,} "
                "clients that have training rows. Lower it, or use participation=all."
            )
        return self.per_round


@dataclass(kw_only=True)
class Uniform(Partial):
    def cohort(self, population: int, round_: int, rng: np.random.Generator) -> np.ndarray:
        return np.sort(rng.choice(population, self.size(population), replace=False))


@dataclass(kw_only=True)
class Poisson(Partial):
    def cohort(self, population: int, round_: int, rng: np.random.Generator) -> np.ndarray:
        # The law of one coin a client, at a cost that doesn't grow with the population.
        count = rng.binomial(population, self.size(population) / population)
        return np.sort(rng.choice(population, count, replace=False))


@dataclass(kw_only=True)
class Cyclic(Partial):
    def period(self, population: int) -> int:
        return -(-population // self.size(population))

    def cohort(self, population: int, round_: int, rng: np.random.Generator) -> np.ndarray:
        period = self.period(population)
        return np.arange((round_ - 1) % period, population, period)
