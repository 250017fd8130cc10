"""What a contestant hands back, and the check that two of them learnt the same."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from benchmarks.bench import Failure
from benchmarks.machine import peak_gigabytes

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Result:
    seconds: list[float]  # of each round
    tensors: Tensors = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    peak: float = field(default_factory=peak_gigabytes)  # of its process, until it was made

    @property
    def per_round(self) -> float:
        """The median, as in a summary's `seconds_per_round`."""
        return median(self.seconds)

    @property
    def warm(self) -> list[float]:
        """The first round pays for imports and trial batches."""
        return self.seconds[1:]


@dataclass(frozen=True)
class Start:
    """What a peer needs to repeat a run of ours."""

    tensors: Tensors
    cohorts: list[list[int]]


def agree(name: str, ours: Tensors, other: Tensors, start: Tensors, within: float = 1e-2) -> float:
    """The distance between two models, as a share of the way that they came.

    Rounding can flip a ReLU or a maximum, which moves a network by much more than its own size.
    """
    gap, way = (
        np.sqrt(sum(np.square(ours[key] - end[key], dtype=float).sum() for key in start))
        for end in (other, start)
    )
    if not gap < within * way:
        raise Failure(f"{name}: the two results are {gap:.3g} apart, after moving by {way:.3g}.")
    return float(gap / way)
