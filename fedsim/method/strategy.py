"""The base class of a method's server half."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.aggregation.door import Query
from fedsim.base.arrays import Arrays
from fedsim.method import buffers
from fedsim.method.declaration import Declaration
from fedsim.method.federation import Federation
from fedsim.metrics import scores, whole_sets
from fedsim.privacy.settings import NORM, TRAIN, PrivateForm
from fedsim.protocol.messages import SCORE, Reply, Request, from_record, to_record

# -- What a method adds to the run folder.


@dataclass
class Report:
    """A method's own results, as `Strategy.report` gives them.

    Args:
        result: Plain values, which become `result` in summary.json.
        clients: Columns of clients.csv, each with a value for every client that trains.
        files: Tables to write as CSV files, by their file names.
        shown: Tables to print at the end, by their titles.
        warnings: Sentences to print, and to keep in the summary.
        models: More models than the fitted one, each a vector. Each is saved as
            model_NAME.safetensors, and scored on every client as NAME_test_mse and so on.

    Example:
        >>> Report(result={"converged": True}).result
        {'converged': True}
    """

    result: dict[str, Any] = field(default_factory=dict)
    clients: dict[str, Any] = field(default_factory=dict)
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    shown: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    models: Arrays = field(default_factory=dict)


# -- The base class of a method's server half.


class Strategy(FlowerStrategy):
    """A method's server half: `initial_state`, `request` and `update`. The core stores the state.

    A subclass is a dataclass, whose fields are its keys in the `strategy` config. The state is a
    dict of NumPy arrays.

    Attributes:
        federation: The clients, their sizes and the model, and a way to ask them questions.
        default_rounds: The number of rounds where the config gives none.
        needs_every_client: If true, absent clients are asked again, and then the run stops.

    Example:
        @dataclass
        class Descent(fedsim.Strategy):
            lr: float

            def update(self, state, reply):
                step = self.lr * reply["update"] / reply["weight"]
                return {"parameters": state["parameters"] - step}
    """

    federation: Federation
    default_rounds: ClassVar[int] = 100
    needs_every_client = False
    resumable: ClassVar[bool] = True
    extendable: ClassVar[bool] = True  # false if early rounds depend on how many there will be
    unit: ClassVar[str] = "client"  # or example: what takes turns, and what privacy protects
    declaration = Declaration()

    def check(self) -> None:
        """Raise InputError, before round 1, if the method doesn't suit the data or the model.

        Example:
            if self.federation.schema.outputs > 1:
                raise fedsim.InputError("This method takes a number or two classes.")
        """

    def private_form(self) -> PrivateForm | None:
        """The sums that the method needs, with their bounds. None if it can't be private.

        Example:
            return fedsim.PrivateForm(clip=1.0)
        """
        return None

    def initial_state(self) -> Arrays:
        """The state before round 1. A resume takes the stored one instead.

        Example:
            start = self.federation.model.initial
            return {"parameters": start, "momentum": np.zeros_like(start)}
        """
        return {"parameters": self.federation.model.initial}

    def request(self, state: Arrays) -> Request:
        """What a round asks of its clients: by default the phase `train`, with the parameters.

        Args:
            state: As the latest round left it. Its arrays are read-only.

        Example:
            return fedsim.Request("train", state, options={"epochs": 2})
        """
        return Request(TRAIN, {"parameters": state["parameters"]})

    def choose_clients(self, state: Arrays, candidates: np.ndarray) -> np.ndarray:
        """The clients that get the round's request: by default all the candidates.

        Args:
            state: As `request` was just given it.
            candidates: The numbers of the clients that `participation` has drawn.

        Example:
            return candidates[np.argsort(state["losses"][candidates])[-10:]]
        """
        return candidates

    @abstractmethod
    def update(self, state: Arrays, reply: Reply) -> Arrays:
        """The next state.

        Args:
            state: As `request` was given it.
            reply: Of all the clients that answered. If nobody did, it has no sums.

        Example:
            return {"parameters": state["parameters"] + reply["update"] / reply["weight"]}
        """

    def finished(self, state: Arrays) -> bool:
        """True ends the run early.

        Args:
            state: Before the next round.

        Example:
            return state["change"] < 1e-8
        """
        return False

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        """Numbers for this round's line in metrics.jsonl: by default the training loss.

        Args:
            state: After the round.
            reply: As `update` was given it.

        Example:
            return {"norm": np.linalg.norm(state["parameters"])}
        """
        if not reply.sums.get("weight") or "loss" not in reply.sums:
            return {}
        return {"train_loss": reply["loss"] / reply["weight"]}

    def fitted(self, state: Arrays) -> Arrays:
        """The model: `parameters`, and perhaps `personal`, with a row for each client.

        Args:
            state: After any round.

        Example:
            return {"parameters": state["average"]}
        """
        return {"parameters": state["parameters"]}

    def report(self, state: Arrays) -> Report:
        """What the method adds to the run folder.

        Args:
            state: After the last round.

        Example:
            return fedsim.Report(result={"change": float(state["change"])})
        """
        return Report()

    def probe(self, state: Arrays, round_: int) -> dict[str, float]:
        """Metrics that are too costly for every round, and are taken with the scores."""
        return {}

    def idle_keys(self) -> dict[str, str]:
        """Keys of a built-in method that this run won't read, each with the reason and a fix."""
        return {}

    def cohort(self, round_: int) -> np.ndarray:
        """The clients asked in a round."""
        return self.federation.cohort(round_)

    def nodes(self, configured: int, population: int) -> int:
        """How many nodes the method runs on."""
        return configured

    # Flower's interface, in terms of the methods above. `arrays` is the state.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state = from_record(arrays)
        request, candidates = self.request(self._state), self.cohort(server_round)
        # A shuffle in place must not reach the schedule's own array.
        chooses = type(self).choose_clients is not Strategy.choose_clients
        chosen = self.choose_clients(self._state, candidates.copy() if chooses else candidates)
        cohort = self.federation.checked_choice(chosen, candidates)
        request = buffers.asking_for_changes(request, self.federation.model)
        query = self.federation.round(request, cohort, server_round, self.needs_every_client)
        return self.federation.aggregator.messages(query)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        reply = self.federation.aggregator.combine(replies)
        attendance = self.federation.aggregator.attendance(reply)
        norm = {"clip": reply[NORM]} if NORM in reply.sums else {}
        change = buffers.take_mean_change(reply)
        with np.errstate(over="ignore", invalid="ignore"):  # the loop checks for divergence
            before = dict(self._state)
            state = self.update(self._state, reply)
        if change is not None:
            fitted = self.fitted(before)["parameters"]
            state = buffers.moved(state, before, fitted, change, self.federation.model)
        metrics = {name: float(value) for name, value in self.metrics(state, reply).items()}
        return to_record(state), MetricRecord({**attendance, **norm, **metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        federation, part = self.federation, str(config["part"])
        fitted = self.fitted(from_record(arrays))
        request = federation.about_model(SCORE, fitted, part=part, detailed=False)
        return federation.aggregator.messages(
            Query(request, federation.scorable(part), server_round)
        )

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        reply = self.federation.aggregator.combine(replies)
        of_all = whole_sets.values(self.federation.model, reply.sums)
        return MetricRecord({**scores.means(scores.totals_of(reply)), **of_all})

    def summary(self) -> None:
        """Flower's hook for logging the settings. They are in the run's config.yaml."""
