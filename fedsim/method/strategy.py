"""The base class of a method's server half."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.base.errors import RunError
from fedsim.data import scores
from fedsim.participation import Schedule
from fedsim.protocol.messages import Arrays, Reply, Request, from_record, merge, to_record

if TYPE_CHECKING:
    from fedsim.method.federation import Federation
    from fedsim.privacy.guard import ServerGuard

MOST_ATTEMPTS = 30  # at reaching a client, for a method that needs them all


@dataclass
class Report:
    """What a method adds to the run folder."""

    result: dict[str, Any] = field(default_factory=dict)  # goes in summary.json
    clients: dict[str, Any] = field(default_factory=dict)  # columns of clients.csv
    files: dict[str, pd.DataFrame] = field(default_factory=dict)  # CSV files, by name
    shown: dict[str, pd.DataFrame] = field(default_factory=dict)  # printed, by title
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PrivateForm:
    """A method that uses only the sum of `updates`, each of norm at most `clip`, can be private.

    `decay` and `momentum` say how it accumulates them, which shapes correlated noise.
    """

    clip: float | None
    decay: float = 1.0
    momentum: float = 0.0
    not_covered: tuple[str, ...] = ()  # what else it publishes


class Strategy(FlowerStrategy):
    """A method is `initial_state`, `request` and `update`. The core stores the state.

    A subclass is a dataclass, whose fields are its keys in the `strategy` config.
    """

    federation: "Federation"
    default_rounds: ClassVar[int] = 100
    needs_every_client = False  # absent clients are asked again, and then the run stops
    resumable: ClassVar[bool] = True
    extendable: ClassVar[bool] = True  # false if early rounds depend on how many there will be
    unit: ClassVar[str] = "client"  # or example: what takes turns, and what privacy protects
    guard: "ServerGuard | None" = None

    def check(self) -> None:
        """Raise InputError if the method doesn't suit the data or the model."""

    def private_form(self) -> PrivateForm | None:
        return None

    def initial_state(self) -> Arrays:
        return {"parameters": self.federation.model.initial}

    def request(self, state: Arrays) -> Request:
        return Request("train", {"parameters": state["parameters"]})

    @abstractmethod
    def update(self, state: Arrays, reply: Reply) -> Arrays:
        """The next state. If nobody answered, the reply has no sums."""

    def finished(self, state: Arrays) -> bool:
        return False

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        """This round's line in metrics.jsonl."""
        if not reply.sums.get("weight") or "loss" not in reply.sums:
            return {}
        return {"train_loss": reply["loss"] / reply["weight"]}

    def probe(self, state: Arrays, round_: int) -> dict[str, float]:
        """Metrics that are too costly for every round, and are taken with the scores."""
        return {}

    def fitted(self, state: Arrays) -> Arrays:
        """The model: `parameters`, and perhaps `personal`, with a row for each client."""
        return {"parameters": state["parameters"]}

    def report(self, state: Arrays) -> Report:
        return Report()

    def cohort(self, round_: int) -> np.ndarray:
        """The clients asked in a round."""
        federation = self.federation
        if self.unit == "example":
            return np.arange(federation.population)
        if self.guard is not None and self.guard.plan.secret_cohorts:
            return self._secret_schedule(round_)
        return self._public_schedule(round_)

    @property
    def units(self) -> int:
        """How many there are to take turns."""
        rows = int(self.federation.sizes["train"].sum())
        return rows if self.unit == "example" else self.federation.population

    def nodes(self, configured: int, population: int) -> int:
        """How many nodes the method runs on."""
        return configured

    # Flower's interface, in terms of the methods above. `arrays` is the state.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        federation = self.federation
        self._state = from_record(arrays)
        self._request = self.request(self._state)
        self._cohort = self.cohort(server_round)
        present = federation.participation.present(self._cohort, federation.seed, server_round)
        if self.guard is not None:
            if self._request.phase != "train":  # the nodes' guards watch that phase
                raise RunError("Under privacy, a round's request must have the phase `train`.")
            self.guard.spend.charge(present, server_round)
        return federation.channel.messages(self._request, present, server_round)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        reply = merge(self.federation.channel.accept(replies))
        if self.needs_every_client:
            reply = self._completed(reply, server_round)
        counts = {"clients": len(reply.clients), "dropped": len(self._cohort) - len(reply.clients)}
        if self.guard is None:
            counts["non_finite"] = int(reply.sums.get("non_finite", 0))
        else:
            reply = self.guard.release(reply, server_round, self.federation.model.size)
            counts = {} if self.guard.plan.secret_cohorts else counts
        with np.errstate(over="ignore", invalid="ignore"):  # the loop checks for divergence
            state = self.update(self._state, reply)
        metrics = {name: float(value) for name, value in self.metrics(state, reply).items()}
        return to_record(state), MetricRecord({**counts, **metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._part = str(config["part"])
        request = self.about_model(
            "score", self.fitted(from_record(arrays)), part=self._part, detailed=False
        )
        clients = self.federation.scorable(self._part)
        return self.federation.channel.messages(request, clients, server_round)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        reply = merge(self.federation.channel.accept(replies))
        return MetricRecord({f"{self._part}_{n}": v for n, v in scores.means(reply.rows).items()})

    def summary(self) -> None:
        """Flower's hook for logging the settings. They are in the run's config.yaml."""

    def about_model(self, phase: str, fitted: Arrays, **options: Any) -> Request:
        """A request that carries a model, as `fitted` gives it."""
        arrays, rows = dict(fitted), {}
        if "personal" in arrays:
            untrained = len(self.federation.names) - self.federation.population
            rows["personal"] = np.pad(arrays.pop("personal"), ((0, untrained), (0, 0)))
        return Request(phase, arrays, rows, options)

    @cached_property
    def _public_schedule(self) -> Schedule:
        return self.federation.participation.schedule(self.units, self.units, self.federation.rng)

    @cached_property
    def _secret_schedule(self) -> Schedule:
        assert self.guard is not None
        return self.federation.participation.schedule(self.units, self.units, self.guard.secret)

    def _completed(self, reply: Reply, round_: int) -> Reply:
        federation, channel = self.federation, self.federation.channel
        for attempt in range(1, MOST_ATTEMPTS):
            if len(reply.clients) == len(self._cohort):
                break
            absent = np.setdiff1d(self._cohort, reply.clients)
            present = federation.participation.present(absent, federation.seed, round_, attempt)
            reply = merge([reply, *channel.poll(self._request, present, round_)])
        if absentees := len(self._cohort) - len(reply.clients):
            raise RunError(
                f"This method needs every client, but in round {round_}, {absentees:,} did not "
                f"answer in {MOST_ATTEMPTS} attempts. Lower participation.dropout, or bring "
                "their sites back and resume."
            )
        return reply
