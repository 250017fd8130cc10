"""Generated data, whose truth is known."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, NonNegative, Positive, Whole
from fedsim.data import limits, threads
from fedsim.data.rows import CHUNK
from fedsim.data.source import DataSettings, Source

PAGE = 512  # numbers in a page of memory, which is slow the first time that it is written

Drawn = tuple[np.ndarray, np.ndarray, dict[str, Any]]


@dataclass(kw_only=True)
class Generated(DataSettings):
    clients: Count

    is_published = True

    def check_size(self, numbers_each: int) -> None:
        if self.clients * numbers_each > limits.CELLS:
            raise InputError(
                f"These data would be over the limit of {limits.CELLS:,} numbers. "
                "Lower data.clients, or the rows of each."
            )

    @abstractmethod
    def generate(self) -> Drawn:
        """x and y, whose first two axes are clients and rows, and the source's other fields."""

    def load(self) -> Source:
        # Naming a client takes as long as drawing its rows.
        drawn, named = threads.both(self.generate, self._names, self.clients)
        x, y, more = drawn
        codes = np.repeat(np.arange(self.clients, dtype=np.int32), y.shape[1])
        client = pd.Categorical.from_codes(codes, dtype=named)
        return Source(x=x.reshape(y.size, -1), y=y.ravel(), client=client, disposable=True, **more)

    def _names(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(pd.RangeIndex(self.clients).astype(str))

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        raise InputError(
            "A run on generated data has no file form to predict from. "
            "Its fitted models are in coefficients.csv and model.safetensors."
        )


@dataclass(kw_only=True)
class Quadratic(Generated):
    """Each client has the same three rows: the gradient noise of Clip21-SGD's counterexample."""

    def __post_init__(self) -> None:
        self.check_size(6)

    def generate(self) -> Drawn:
        noise = np.sqrt(0.75) * np.array([[3.0, 0.0], [0.0, 4.0], [-3.0, -4.0]])
        return np.tile(noise, (self.clients, 1, 1)), np.zeros((self.clients, 3)), {}


@dataclass(kw_only=True)
class Regressions(Generated):
    seed: Whole
    rows: Count
    dimensions: Count

    def __post_init__(self) -> None:
        self.check_size(self.rows * self.dimensions)

    def normal_rows(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Standard normal inputs. Only one thread can draw, so others get the memory ready."""
        x = np.empty((self.clients, rows, self.dimensions))

        def touched(block: slice) -> np.ndarray:
            x[block].reshape(-1)[::PAGE] = 0
            return x[block]

        blocks = threads.blocks(self.clients, 4 * CHUNK // x[0].size)
        for ready in threads.ahead(touched, blocks, self.clients * rows):
            rng.standard_normal(out=ready)
        return x


@dataclass(kw_only=True)
class Mixture(Regressions):
    """Each client has one of K regressions: y = x·θ_k + N(0, σ²), with x ~ N(0, I).

    The θ_k are random, and scaled so that the nearest two are snr · σ apart.
    """

    components: Count
    snr: Positive
    sigma: Positive
    span: Annotated[float, Field(ge=1, le=1e6)] | None

    def generate(self) -> Drawn:
        rng = randomness.generator(self.seed, "mixture")
        theta = rng.standard_normal((self.components, self.dimensions))
        if self.span is not None:
            if not 3 <= self.components <= self.dimensions:
                raise InputError("data.span needs 3 ≤ data.components ≤ data.dimensions.")
            theta = np.eye(self.components, self.dimensions)
            theta[-1] *= np.sqrt(2 * self.span**2 - 1)
        if self.components > 1:
            theta *= self.snr * self.sigma / distances(theta).min()
        labels = rng.integers(self.components, size=self.clients)
        x = self.normal_rows(rng, self.rows)
        y, noise = threads.both(
            lambda: np.einsum("crd,cd->cr", x, theta.take(labels, axis=0)),
            lambda: rng.normal(0, self.sigma, x.shape[:2]),
            self.clients * self.rows,
        )
        y += noise
        return x, y, {"truth": {"theta": theta, "labels": labels}}


def distances(points: np.ndarray) -> np.ndarray:
    """Between all pairs of different points."""
    first, second = np.triu_indices(len(points), 1)
    return np.linalg.norm(points[first] - points[second], axis=1)


@dataclass(kw_only=True)
class Shift(Regressions):
    """Each client gets fresh test rows beside its own."""

    test_rows: Count
    noise_variance: NonNegative

    def __post_init__(self) -> None:
        self.check_size((self.rows + self.test_rows) * self.dimensions)

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return self.normal_rows(rng, self.rows + self.test_rows)

    def noisy(
        self, x: np.ndarray, y: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> Drawn:
        is_test = np.tile(np.arange(y.shape[1]) >= self.rows, self.clients)
        y = y + rng.normal(0, self.noise_variance**0.5, y.shape)
        return x, y, {"is_test": is_test, "truth": {"labels": labels}}


@dataclass(kw_only=True)
class ConceptShift(Shift):
    """x ~ N(1, I), and client k has β_k = ±√(1 − s²) β_0 + s ε_k, with β_0 and ε_k ~ N(0, I)."""

    s: Annotated[float, Field(ge=0, le=1)]

    def generate(self) -> Drawn:
        rng = randomness.generator(self.seed, "concept shift")
        labels, shared = rng.integers(2, size=self.clients), rng.standard_normal(self.dimensions)
        beta = np.outer(2 * labels - 1, shared) * np.sqrt(1 - self.s**2)
        beta += self.s * rng.standard_normal(beta.shape)
        x = 1 + self.inputs(rng)
        return self.noisy(x, np.einsum("crd,cd->cr", x, beta), labels, rng)


@dataclass(kw_only=True)
class CovariateShift(Shift):
    """Each group's x ~ N(its own centre, I), and all share y = Σ_i sin(2 a_i·x), for three a_i."""

    groups: Count
    spread: NonNegative

    def generate(self) -> Drawn:
        rng = randomness.generator(self.seed, "covariate shift")
        labels = np.arange(self.clients) % self.groups
        centres = self.spread * rng.standard_normal((self.groups, self.dimensions))
        directions = rng.standard_normal((self.dimensions, 3))
        directions /= np.linalg.norm(directions, axis=0)
        x = centres[labels, None] + self.inputs(rng)
        return self.noisy(x, np.sin(2 * x @ directions).sum(axis=2), labels, rng)
