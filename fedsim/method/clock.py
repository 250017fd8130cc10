"""Simulated time: how long each client takes for its turn, and how long the rounds have lasted."""

from dataclasses import dataclass

import numpy as np

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.settings import NonNegative, Positive
from fedsim.training.settings import local_settings


@dataclass
class Clock:
    seconds: np.ndarray  # of a turn, for each client that trains
    deadline: float  # of a round
    now: float = 0.0

    def in_time(self, clients: np.ndarray) -> np.ndarray:
        return clients[self.seconds[clients] <= self.deadline]

    def wait_for(self, clients: np.ndarray) -> None:
        self.now += min(float(self.seconds[clients].max(initial=0)), self.deadline)


@dataclass(kw_only=True)
class Speeds:
    """The keys are explained in conf/clock/simulated.yaml."""

    seconds_per_row: Positive
    spread: NonNegative
    deadline: Positive | None

    def clock(self, client: object, sizes: np.ndarray, seed: int) -> Clock:
        """`sizes` are the training rows of the clients that have any."""
        draws = randomness.generator(seed, "speeds").standard_normal(len(sizes))
        rows = _rows_a_turn(client, sizes) * getattr(client, "_models_a_turn", 1)
        seconds = rows * self.seconds_per_row * np.exp(self.spread * draws)
        if self.deadline is not None and self.deadline < seconds.min():
            raise InputError(
                f"No client meets clock.deadline={self.deadline:g}. Raise it: the fastest takes "
                f"{seconds.min():.3g} s, and the median client {np.median(seconds):.3g} s."
            )
        return Clock(seconds, self.deadline or np.inf)


def no_clock() -> None:
    return None


def _rows_a_turn(client: object, sizes: np.ndarray) -> np.ndarray:
    batches = np.minimum(sizes, getattr(client, "batch_size", None) or sizes)
    if steps := local_settings(client).steps:
        return steps * batches
    return client.epochs * sizes if hasattr(client, "epochs") else batches
