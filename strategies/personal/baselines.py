"""The two ends that a federated method is judged against: no sharing, and pooled data.

Linear regression is solved exactly, in one round. Other models are trained by SGD.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import NonNegative
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import PENALTIES

IDLE_IF_EXACT = dict.fromkeys(
    ("lr", "epochs", "batch_size", "shuffle", "warm_share"),
    "this linear regression is solved exactly. Leave it out, or train by rounds with model=mlp.",
)
IDLE_IF_ALL_AT_ONCE = {"participation": "this baseline takes all the rows at once. Leave it out."}
IDLE_IF_TRAINED = {
    "ridge": "it is for a linear regression that is solved exactly, and this model is trained by "
    "rounds. Leave it out, or use strategy.local.weight_decay."
}


@dataclass(kw_only=True)
class Baseline(Strategy):
    ridge: NonNegative | Literal["auto"]

    @property
    def exact(self) -> bool:
        return self.federation.least_squares

    def idle_keys(self) -> dict[str, str]:
        return IDLE_IF_EXACT | IDLE_IF_ALL_AT_ONCE if self.exact else IDLE_IF_TRAINED

    def initial_state(self) -> Arrays:
        if not self.exact:
            return super().initial_state()
        penalty = self.ridge
        if penalty == "auto":
            errors = self.federation.ask(Request("leave_one_out"))["errors"]
            penalty = PENALTIES[np.argmin(errors)]
        zero = np.zeros(self.federation.model.size)
        return {"parameters": zero, "ridge": np.array(penalty, float), "solved": np.array(False)}

    def request(self, state: Arrays) -> Request:
        if self.exact:
            return Request("solve", options={"ridge": float(state["ridge"])})
        return super().request(state)

    def finished(self, state: Arrays) -> bool:
        return bool(state.get("solved", False))

    @property
    def needs_every_client(self) -> bool:  # type: ignore[override]
        return hasattr(self, "federation") and self.exact  # a config is checked before it has one

    def check(self) -> None:
        if self.exact and self.federation.clock is not None:
            raise InputError(
                "This method solves a linear model exactly, so its clients take no turns that "
                "clock= could time. Leave that out, or use strategy=fedavg."
            )

    def cohort(self, round_: int) -> np.ndarray:
        return np.arange(self.federation.population) if self.exact else super().cohort(round_)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if self.exact:
            solution = reply["solution"] / reply["weight"]
            return state | {"parameters": solution, "solved": np.array(True)}
        if not reply.sums.get("weight"):
            return state
        return {"parameters": state["parameters"] + reply["update"] / self.total_weight(reply)}

    def total_weight(self, reply: Reply) -> float:
        return reply["weight"]

    def report(self, state: Arrays) -> Report:
        return Report(result={"ridge": float(state["ridge"])} if self.exact else {})


@dataclass(kw_only=True)
class Local(Baseline):
    """Each client trains alone. One with no training rows gets the mean of the others' models."""

    def total_weight(self, reply: Reply) -> float:
        return float(self.federation.rows)


@dataclass(kw_only=True)
class Pooled(Baseline):
    """One model on all the rows, as if they could be brought together. A round is an epoch."""

    default_rounds = 20

    def nodes(self, configured: int, population: int) -> int:
        return 1

    def cohort(self, round_: int) -> np.ndarray:
        return np.arange(self.federation.population)

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | IDLE_IF_ALL_AT_ONCE

    def check(self) -> None:
        if self.federation.participation.dropout:
            raise InputError("strategy=pooled has no clients to drop out. Leave dropout at 0.")
        if self.federation.clock is not None:
            raise InputError("strategy=pooled has no clients to wait for. Leave clock= out.")
