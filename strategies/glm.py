"""Linear or logistic regression by Newton's method: the fit to the pooled training rows.

The intercepts (one, or one for each site) are eliminated before the solve, so that it stays the
size of the slopes however many sites there are. With c_j, w_j and r_j their terms:

    S = XᵀWX − Σ_j c_j c_jᵀ / w_j      δβ = S⁻¹ (Xᵀr − Σ_j c_j r_j / w_j)
    δa_j = (r_j − c_j·δβ) / w_j
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.report import Report
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, Request

from . import glm_report
from .glm_newton import NewtonSystem

MOST_COLUMNS = 4000
TOLERANCE = 1e-12  # on the relative change in deviance


@dataclass(kw_only=True)
class Glm(Strategy):
    site_intercepts: bool

    needs_every_client = True

    def initial_state(self) -> Arrays:
        federation = self.federation
        zero = np.zeros(
            federation.schema.inputs + (federation.population if self.site_intercepts else 1)
        )
        return {"point": zero, "step": zero, "deviance": np.array(np.inf), "done": np.array(False)}

    def request(self, state: Arrays) -> Request:
        return self._about("train", state["point"])

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        gain = state["deviance"] - reply["deviance"]
        negligible = TOLERANCE * (reply["deviance"] + 0.1)
        # Nearly collinear columns have huge slopes, whose rounding shows in the deviance.
        negligible += 1e-14 * np.linalg.norm(state["point"]) * np.sqrt(reply["deviance"])
        if not gain > -negligible:  # the last step overshot, so take half of it back
            return state | {"point": state["point"] - state["step"] / 2, "step": state["step"] / 2}
        step = self._system(state, reply).step()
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
        model = {"parameters": np.append(slopes, np.median(intercepts))}
        if self.site_intercepts:
            model["personal"] = np.column_stack([np.tile(slopes, (len(intercepts), 1)), intercepts])
        return model

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"deviance": reply["deviance"] * self.federation.schema.target_scale**2}

    def report(self, state: Arrays) -> Report:
        federation, point = self.federation, state["point"]
        system = self._system(state, federation.ask(self.request(state)))
        null = self._null if system.rank < federation.schema.inputs else np.zeros((system.rank, 0))
        separated = 0
        if federation.schema.classes is not None:
            request = self._about("separated", point, system.step())
            separated = int(federation.ask(request)["separated"])
        return glm_report.report(point, system, null, separated, self.finished(state))

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        inputs = self.federation.schema.inputs
        slopes, own = {"slopes": point[:inputs]}, {"intercepts": point[inputs:]}
        if step is not None:
            slopes["slopes_step"], own["intercepts_step"] = step[:inputs], step[inputs:]
        return Request(phase, slopes, own) if self.site_intercepts else Request(phase, slopes | own)

    def _system(self, state: Arrays, reply: Reply) -> NewtonSystem:
        return NewtonSystem(
            self.federation, self.request(state), reply, lambda: self._null.shape[1]
        )

    @cached_property
    def _null(self) -> np.ndarray:
        """As columns, the collinear directions. They are judged at zero, where rows weigh alike."""
        request = self.request(self.initial_state())
        reply = self.federation.ask(request)
        inputs = self.federation.schema.inputs
        directions = NewtonSystem(self.federation, request, reply, lambda: inputs).directions()
        return directions.right[:, ~directions.real]

    def check(self) -> None:
        schema = self.federation.schema
        self.federation.require_linear("glm")
        self.federation.require_everyone()
        if schema.outputs > 1:
            raise InputError(
                f"strategy=glm fits a number or two classes, but {schema.target} has "
                f"{listed(schema.classes or [])}. Make two with data.positive=[...], or use "
                "strategy=fedavg."
            )
        if schema.inputs > MOST_COLUMNS:
            raise InputError(
                f"strategy=glm takes up to {MOST_COLUMNS:,} columns, not {schema.inputs:,}. "
                "Use fewer, or strategy=fedavg."
            )
