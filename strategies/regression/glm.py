"""Linear, logistic or Poisson regression by Newton's method: the fit to the pooled training rows.

The intercepts (one, or one for each site) are eliminated before the solve, so that it stays the
size of the slopes however many sites there are. With c_j, w_j and r_j their terms:

    S = XᵀWX − Σ_j c_j c_jᵀ / w_j      δβ = S⁻¹ (Xᵀr − Σ_j c_j r_j / w_j)
    δa_j = (r_j − c_j·δβ) / w_j
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import CAPPED_LOSS, FamilyName, Response
from fedsim.stats.roots import Aliased

from .glm_report import Fit
from .newton import TOLERANCE, NewtonSystem, half_step_back

MOST_COLUMNS = 4000


@dataclass(kw_only=True)
class Glm(Strategy):
    site_intercepts: bool
    family: FamilyName = "auto"
    errors: Literal["model", "robust", "cluster"] = "model"

    needs_every_client = True
    declaration = Declaration(
        formula_parts=("no intercept", "offset"),
        private_halves={
            "any": (
                "fedsim.strategies.regression.private.PrivateGlm",
                "fedsim.clients.regression.private.PrivateGlmClient",
            )
        },
    )

    def initial_state(self) -> Arrays:
        if self.family == "poisson":
            self._check_counts()
        zero = self._zero
        return {"point": zero, "step": zero, "deviance": np.array(np.inf), "done": np.array(False)}

    def request(self, state: Arrays) -> Request:
        request = self._about("train", state["point"])
        return replace(request, options={"from_counts": True}) if self._starts(state) else request

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if self._starts(state):  # not a step downhill from zero, so only an absurd one is halved
            point = self._system(self.request(state), reply).step()
            return state | {"point": point, "step": point, "deviance": np.array(CAPPED_LOSS)}
        gain = state["deviance"] - reply["deviance"]
        negligible = TOLERANCE * (reply["deviance"] + 0.1)
        # Nearly collinear columns have huge slopes, whose rounding shows in the deviance.
        negligible += 1e-14 * np.linalg.norm(state["point"]) * np.sqrt(reply["deviance"])
        if not gain > -negligible:
            return half_step_back(state, "point")
        step = self._system(self.request(state), reply).step()
        return {
            "point": state["point"] + step,
            "step": step,
            "deviance": np.array(reply["deviance"]),
            "done": np.array(gain < negligible),
        }

    def finished(self, state: Arrays) -> bool:
        return bool(state["done"])

    def fitted(self, state: Arrays) -> Arrays:
        """A site that wasn't in training gets the median intercept."""
        slopes, intercepts = np.split(state["point"], [self.federation.schema.inputs])
        model = {"parameters": np.append(slopes, np.median(intercepts))} | self._response.mark
        if self.site_intercepts:
            model["personal"] = np.column_stack([np.tile(slopes, (len(intercepts), 1)), intercepts])
        return model

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"deviance": reply["deviance"] * self._response.units.target_scale**2}

    def report(self, state: Arrays) -> Report:
        federation, point = self.federation, state["point"]
        request = self._about("train", point)
        system = self._system(request, federation.ask(request))
        separated = 0
        if self._response.family.name != "gaussian":
            request = self._about("separated", point, system.step())
            separated = int(federation.ask(request)["separated"])
        fit = Fit(self._response, self.errors, system.without_aliased(point), system, separated)
        return fit.report(converged=self.finished(state))

    @cached_property
    def _response(self) -> Response:
        return Response(self.federation.schema, self.family)

    @property
    def _zero(self) -> np.ndarray:
        intercepts = self.federation.population if self.site_intercepts else 1
        return np.zeros(self.federation.schema.inputs + intercepts)

    def _starts(self, state: Arrays) -> bool:
        """Counts may be far from e⁰, so their first round fits the logs of the counts instead."""
        return self.family == "poisson" and bool(np.isinf(state["deviance"]))

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        inputs = self.federation.schema.inputs
        slopes, own = {"slopes": point[:inputs]}, {"intercepts": point[inputs:]}
        if step is not None:
            slopes["slopes_step"], own["intercepts_step"] = step[:inputs], step[inputs:]
        return Request(phase, slopes, own) if self.site_intercepts else Request(phase, slopes | own)

    def _system(self, request: Request, reply: Reply) -> NewtonSystem:
        return NewtonSystem(self.federation, request, reply, lambda: self._aliased)

    @cached_property
    def _aliased(self) -> Aliased:
        """They are judged with rows that weigh alike."""
        request = self._about("train", self._zero)
        request = replace(request, options={"even": True})
        reply = self.federation.ask(request)
        inputs = self.federation.schema.inputs
        every = Aliased(np.ones(inputs, bool), np.eye(inputs))
        directions = NewtonSystem(self.federation, request, reply, lambda: every).directions()
        return Aliased.of(directions.right[:, ~directions.real])

    def check(self) -> None:
        schema = self.federation.schema
        self.federation.require_linear("glm")
        self.federation.require_everyone()
        self._response.check("glm")
        if self.site_intercepts and not schema.has_intercept:
            raise InputError(
                "data.formula has no intercept, but strategy.site_intercepts=true gives each "
                "client one. Take the 0 or -1 out of the formula."
            )
        if self.errors == "cluster" and self.federation.population < 2:
            raise InputError(
                "strategy.errors=cluster needs several clients. Use strategy.errors=robust."
            )
        if schema.inputs > MOST_COLUMNS:
            raise InputError(
                f"strategy=glm takes up to {MOST_COLUMNS:,} columns, not {schema.inputs:,}. "
                "Use fewer, or strategy=fedavg."
            )

    def _check_counts(self) -> None:
        if rows := int(self.federation.ask(Request("not_counts"))["rows"]):
            raise InputError(
                f"strategy.family=poisson needs counts, but {self.federation.schema.target} is "
                f"negative or not whole in {rows:,} of the rows. For a rate, give the count as "
                "the target and add offset(log(EXPOSURE)) to data.formula."
            )
