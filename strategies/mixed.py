"""A linear mixed model, grouped by client: the fit to the pooled training rows.

    y_j = X_j β + Z_j b_j + ε_j,      b_j ~ N(0, σ²ΛΛᵀ),      ε_j ~ N(0, σ²I)

β and σ² follow from Λ, so only Λ is searched for. A round asks about several Λ, and keeps the
best. The sums give its exact gradient and Hessian too, from which the next round's are made.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.report import Report
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, Request

from . import mixed_report
from .mixed_design import design, random_terms
from .mixed_profile import Profile, deviance, profile
from .mixed_steps import Steps

STARTS = (0.03, 0.2, 0.6, 2.0, 10.0, 100.0)  # Λ is at first these multiples of I
TOLERANCE = 1e-12  # on what the deviance can still fall by
ROUNDING = 1e-12  # of the deviance, for each row
MOST_NUMBERS = 2**22  # in the sums about one Λ


@dataclass(kw_only=True)
class Mixed(Strategy):
    reml: bool

    needs_every_client = True
    formula_parts = ("random", "no intercept", "offset")

    def initial_state(self) -> Arrays:
        state = design(self.federation.schema, self.federation.ask(Request("moments"))["moments"])
        if self._rows <= state["kept"].sum() + 1:
            raise InputError(
                f"strategy=mixed has {self._rows:,} rows for {state['kept'].sum():,} fixed effects "
                "and two variances or more. Use fewer columns, or strategy=pooled."
            )
        identity = np.eye(state["to_z"].shape[1])
        return state | {
            "factors": np.multiply.outer(STARTS, identity),
            "axes": identity,
            "factor": 0 * identity,
            "beta": np.zeros(state["kept"].sum()),
            "deviance": np.array(np.inf),
            "gain": np.array(np.inf),
            "radius": np.array(1.0),
        }

    def request(self, state: Arrays) -> Request:
        arrays = {"to_z": state["to_z"] @ state["axes"], "to_u": state["to_u"]}
        return Request("train", arrays | {"factors": state["factors"]})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        freedom, rounding = self._freedom(state), ROUNDING * self._rows
        pairs = zip(reply["S"], reply["D"], strict=True)
        values = np.array([deviance(s, d, freedom, self.reml) for s, d in pairs])
        # Near the end the values differ only by rounding, and Newton's step, the first, is best.
        best = np.argmax(values <= values.min() + rounding)
        fall = state["deviance"] - values[best]
        if fall > -rounding:
            sums = {name: each[best] for name, each in reply.sums.items() if np.ndim(each)}
            clients = self.federation.population
            at = profile(state["factors"][best], sums, clients, freedom, self.reml)
            state = state | {"to_z": state["to_z"] @ state["axes"]}
        else:
            at = Profile.stored(state)
        radius = min(1.0, float(state["radius"]) * (4 if fall > rounding else 1 / 16))
        steps = Steps(at)
        factors = [steps.newton(radius * share) for share in (2, 0.4, 0.1)]
        factors += [steps.scoring(radius * share) for share in (1, 0.3, 4, 30)]
        search = {"axes": steps.axes, "factor": steps.factor, "factors": factors}
        search |= {"gain": steps.gain, "radius": radius}
        return state | at._asdict() | {name: np.array(value) for name, value in search.items()}

    def finished(self, state: Arrays) -> bool:
        return bool(state["gain"] < TOLERANCE or state["radius"] < 1e-5)

    def fitted(self, state: Arrays) -> Arrays:
        """The fixed effects, and what a client needs to add its own."""
        parameters = state["start"] + state["to_u"][:-1, :-1] @ state["beta"]
        return {"parameters": parameters, "to_z": state["to_z"], "factor": state["factor"]}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        schema, freedom = self.federation.schema, self._freedom(state)
        return {"log_likelihood": mixed_report.log_likelihood(schema, state, freedom, self.reml)}

    def report(self, state: Arrays) -> Report:
        parameters, freedom = self.fitted(state)["parameters"], self._freedom(state)
        return mixed_report.report(self.federation, state, parameters, freedom, self.reml)

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        federation.require_linear("mixed")
        federation.require_everyone()
        if schema.classes is not None:
            raise InputError(
                f"strategy=mixed fits a number, but {schema.target} has classes. Use "
                "strategy=glm strategy.errors=cluster, or data.task=regression if they are amounts."
            )
        if not 1 < federation.population < self._rows:
            raise InputError(
                "strategy=mixed needs two clients or more, and one with several rows, to tell the "
                "clients' variance from the rows'. Check data.client, or use strategy=glm."
            )
        q = len(random_terms(schema))
        if q * (q + 1) // 2 * (q * (schema.inputs + 2)) ** 2 > MOST_NUMBERS:
            raise InputError(
                f"With {schema.inputs:,} columns and {q} random terms, the sums of strategy=mixed "
                f"would hold over {MOST_NUMBERS:,} numbers. Use fewer of either."
            )
        if "residual" in random_terms(schema):
            raise InputError("The rows' own variance is named residual. Rename that column.")

    @property
    def _rows(self) -> int:
        return int(self.federation.sizes["train"].sum())

    def _freedom(self, state: Arrays) -> int:
        return self._rows - self.reml * len(state["beta"])
