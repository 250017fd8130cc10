"""Linear or logistic regression by Newton's method: exactly the fit to the pooled rows.

The intercepts (one, or one for each site) are eliminated before the solve, so that it stays the
size of the slopes however many sites there are. With c_j, w_j and r_j their terms:

    S = XᵀWX − Σ_j c_j c_jᵀ / w_j      δβ = S⁻¹ (Xᵀr − Σ_j c_j r_j / w_j)
    δa_j = (r_j − c_j·δβ) / w_j
"""

from dataclasses import dataclass

import numpy as np

from fedsim.errors import InputError, listed
from fedsim.messages import Arrays, Reply, Request
from fedsim.strategy import Report, Strategy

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
        slopes, intercepts = np.split(state["point"], [self.federation.schema.inputs])
        if self.site_intercepts:
            return Request("train", {"slopes": slopes}, rows={"intercepts": intercepts})
        return Request("train", {"slopes": slopes, "intercepts": intercepts})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        gain = state["deviance"] - reply["deviance"]
        negligible = TOLERANCE * (reply["deviance"] + 0.1)
        if not gain > -negligible:  # the last step overshot, so take half of it back
            return state | {"point": state["point"] - state["step"] / 2, "step": state["step"] / 2}
        step = NewtonSystem(reply).step()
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
        reply = self.federation.ask(self.request(state))
        return glm_report.report(self.federation, state["point"], reply, self.finished(state))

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
