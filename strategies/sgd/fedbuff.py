"""The server half of FedBuff (Nguyen et al. 2022, arXiv 2106.06639), on the simulated clock.

Many clients train at once, each from the model that it was last given. When one ends, another
begins. A round is one step of the server, once K updates have arrived:

    θ ← θ + server_lr · (1/K) Σ_i Δ_i / (1 + τ_i)^staleness

τ_i counts the steps since client i began. Nothing but the clock orders the arrivals, so a client
is asked for its update only in the round in which that arrives.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from fedsim import InputError, Reply, Request, Strategy
from fedsim.base.arrays import Arrays
from fedsim.base.settings import Count, NonNegative, Positive
from fedsim.method.clock import Clock

IDLE = -1
USUAL_CONCURRENCY, USUAL_BUFFER = 100, 10


@dataclass
class Versions:
    """As an array with each client's model, but a model that many have is held only once."""

    models: np.ndarray
    places: np.ndarray

    def __getitem__(self, clients: np.ndarray) -> np.ndarray:
        return self.models[self.places[clients]]


@dataclass(kw_only=True)
class FedBuff(Strategy):
    concurrency: Count | None
    buffer: Count | None
    server_lr: Positive
    staleness: NonNegative

    def check(self) -> None:
        federation = self.federation
        federation.require_everyone()
        if federation.clock is None or federation.clock.deadline < np.inf:
            raise InputError("strategy=fedbuff needs clock=simulated, and no clock.deadline.")
        if not self._buffer <= self._concurrency <= federation.population:
            raise InputError(
                "strategy.buffer must be at most strategy.concurrency, and that at most the "
                f"{federation.population:,} clients. Lower them."
            )

    def initial_state(self) -> Arrays:
        population, x = self.federation.population, self.federation.model.initial
        return {
            "parameters": x,
            "models": np.empty((0, len(x)), x.dtype),  # earlier ones that are still trained from
            "steps": np.zeros(1, np.int64),  # at which those were made, and last the present one
            "began": np.full(population, IDLE),  # the step
            "due": np.full(population, np.inf),
            "now": np.array(0.0),
        }

    def request(self, state: Arrays) -> Request:
        self._fill_buffer(state)
        models = np.vstack([state["models"], state["parameters"]])
        self._starts = Versions(models, np.searchsorted(state["steps"], self._began))
        self._discounts = (1.0 + state["steps"][-1] - self._began) ** -self.staleness
        rows: dict[str, Any] = {"start": self._starts, "discount": self._discounts}
        return Request("train", rows=rows)

    def choose_clients(self, state: Arrays, candidates: np.ndarray) -> np.ndarray:
        return self._arrived

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        x, trainable = state["parameters"], self.federation.model.trainable
        if reply.sums:
            step = reply["update"] / self._buffer
            step[:trainable] *= self.server_lr
            # Buffers move towards the clients' own: stale changes could make a variance negative.
            gaps = self._starts[reply.clients][:, trainable:] - x[trainable:]
            step[trainable:] += self._discounts[reply.clients] @ gaps / self._buffer
            x = x + step
        self._began[self._arrived], self._clock.now = IDLE, self._now
        in_use = np.isin(state["steps"], self._began)
        return {
            "parameters": x,
            "models": self._starts.models[in_use],
            "steps": np.append(state["steps"][in_use], state["steps"][-1] + 1),
            "began": self._began,
            "due": self._due,
            "now": np.array(self._now),
        }

    def _fill_buffer(self, state: Arrays) -> None:
        """A client that has ended, or has dropped out, begins again only after the step."""
        step, now = int(state["steps"][-1]), float(state["now"])
        arrived: list[int] = []
        began, due = state["began"].copy(), state["due"].copy()
        federation, filled = self.federation, 0
        rng = federation.rng("fedbuff", step)
        while filled < self._buffer and len(arrived) < federation.population:
            idle, free = np.flatnonzero(began == IDLE), self._concurrency - np.isfinite(due).sum()
            new = rng.choice(idle, min(free, len(idle)), replace=False)
            began[new], due[new] = step, now + self._clock.seconds[new]
            arrived.append(first := int(due.argmin()))
            now, due[first] = float(due[first]), np.inf
            filled += len(
                federation.participation.present(np.array([first]), federation.seed, step + 1)
            )
        self._began, self._due, self._now, self._arrived = began, due, now, np.array(arrived)

    @property
    def _clock(self) -> Clock:
        assert self.federation.clock is not None
        return self.federation.clock

    @property
    def _concurrency(self) -> int:
        usual = max(USUAL_CONCURRENCY, self.buffer or 0)
        return self.concurrency or min(usual, self.federation.population)

    @property
    def _buffer(self) -> int:
        return self.buffer or min(USUAL_BUFFER, ceil(self._concurrency / 3))
