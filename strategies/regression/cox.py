"""Cox regression with a baseline hazard for each client, by Newton's method.

    hazard of a row x at client j:  h_j(t) exp(x·β)

The partial log-likelihood, its gradient g and the information H are sums over clients, so

    β ← β + H⁻¹ g        Var β = H⁻¹

is the fit to the pooled rows, stratified by client. A step that lowers the likelihood is halved.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request

from .inference import IMPUTED, as_shown, by_term, coefficient_table, covariance_table
from .newton import NOT_CONVERGED, TOLERANCE, half_step_back

MOST_COLUMNS = 2000
CODINGS = (["0", "1"], ["1", "2"], ["false", "true"], ["no", "yes"])  # censored, and an event
COLLINEAR = 1e-10  # the share of a column's information that earlier columns must leave


@dataclass(kw_only=True)
class Cox(Strategy):
    needs_every_client = True
    declaration = Declaration(formula_parts=("Surv", "strata", "offset"))

    def initial_state(self) -> Arrays:
        zero = np.zeros(self.federation.schema.inputs)
        start = {"slopes": zero, "step": zero, "means": zero, "done": np.array(False)}
        return start | {"log_likelihood": np.array(-np.inf)}

    def request(self, state: Arrays) -> Request:
        return Request("train", {"slopes": state["slopes"]})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if "null" not in state:  # the first round is at β = 0, where all rows weigh alike
            state = state | {
                "null": np.array(reply["log_likelihood"]),
                "identified": _identified(reply["information"], reply["events"]),
                "means": reply["total"] / self.federation.sizes["train"].sum(),
            }
        gain = reply["log_likelihood"] - state["log_likelihood"]
        negligible = TOLERANCE * (abs(reply["log_likelihood"]) + 1)
        if not gain > -negligible:
            return half_step_back(state, "slopes")
        step = _inverse(reply["information"], state["identified"]) @ reply["gradient"]
        return state | {
            "slopes": state["slopes"] + step,
            "step": step,
            "log_likelihood": np.array(reply["log_likelihood"]),
            "done": np.array(gain < negligible),
        }

    def finished(self, state: Arrays) -> bool:
        return bool(state["done"])

    def fitted(self, state: Arrays) -> Arrays:
        """The model gives the log of the hazard, relative to a row of the training means."""
        return {"parameters": np.append(state["slopes"], -state["means"] @ state["slopes"])}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"log_likelihood": reply["log_likelihood"]}

    def report(self, state: Arrays) -> Report:
        federation, schema = self.federation, self.federation.schema
        reply = federation.ask(self.request(state))
        units = np.where(state["identified"], schema.to_user_units()[0], np.nan)
        covariance = _inverse(reply["information"], state["identified"]) * np.outer(units, units)
        table = coefficient_table(
            schema.terms, state["slopes"] * units, covariance, ratio="hazard_ratio"
        )
        rows, events = int(federation.sizes["train"].sum()), int(reply["events"])
        concordances = {
            f"{part}_concordance".removeprefix("train_"): self._concordance(state, part)
            for part, sizes in federation.sizes.items()
            if sizes.any()
        }
        title = f"Hazard that {schema.target} is {(schema.classes or [])[-1]}, within "
        title += f"clients: {events:,} events in {rows:,} rows"
        title += "".join(f", {k} {v:.3f}" for k, v in concordances.items() if v is not None)
        return Report(
            result={
                **by_term(table),
                "log_likelihood": reply["log_likelihood"],
                "null_log_likelihood": float(state["null"]),
                **concordances,
                "events": events,
                "rows_used": rows,
                "converged": self.finished(state),
            },
            files={
                "coefficients.csv": table,
                "covariance.csv": covariance_table(schema.terms, covariance),
            },
            shown={title: as_shown(table)},
            warnings=list(self._warnings(state, table)),
        )

    def _concordance(self, state: Arrays, part: str) -> float | None:
        request = Request("concordance", {"slopes": state["slopes"]}, options={"part": part})
        # Clients without such rows too, as a secure sum needs everyone.
        reply = self.federation.ask(request, np.arange(len(self.federation.names)))
        return reply["concordant"] / reply["pairs"] if reply["pairs"] else None

    def _warnings(self, state: Arrays, table: pd.DataFrame) -> Iterator[str]:
        terms = np.array(self.federation.schema.terms)
        if not state["identified"].all():
            yield (
                "These terms are constant within each client's risk sets, or follow from earlier "
                f"terms, so they are left out and blank: {listed(terms[~state['identified']], 10)}."
            )
        # At a finite optimum the last step is nil. Towards an infinite one, it stays near 1,
        # until the information has faded and the error dwarfs even a huge slope.
        has_faded = (np.abs(state["slopes"]) > 100) & (table["p_value"].to_numpy() > 0.99)
        endless = (np.abs(state["step"]) > 1e-2) | has_faded
        if not self.finished(state):
            yield NOT_CONVERGED
        elif endless.any():
            yield (
                f"The estimates of {listed(terms[endless], 10)} may really be infinite, as when a "
                "level has no event. Merge rare levels, or leave those terms out."
            )
        if self.federation.imputed:
            yield IMPUTED

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        if not schema.is_survival:
            raise InputError(
                "strategy=cox needs each row's time and event. Name them in a formula, as in "
                "'data.formula=Surv(time, event) ~ age + sex'."
            )
        if [name.lower() for name in schema.classes or ()] not in CODINGS:
            raise InputError(
                f"{schema.target} has the values {listed(schema.classes or ())}, and it isn't "
                "clear which are events. Name those in data.positive=[...]."
            )
        federation.require_linear("cox")
        federation.require_everyone()
        if not 0 < schema.inputs <= MOST_COLUMNS:
            raise InputError(
                f"strategy=cox takes 1 to {MOST_COLUMNS:,} columns, not {schema.inputs:,}. "
                "Change the terms of data.formula."
            )
        # The usual scores take the event for a class, and would ignore how long a row was watched.
        federation.scored = np.zeros_like(federation.scored)


def _identified(information: np.ndarray, events: int) -> np.ndarray:
    """Which columns add to those before them: the pivots of a Cholesky factorisation."""
    factor = np.zeros_like(information)
    for j in range(len(factor)):
        rest = information[j:, j] - factor[j:, :j] @ factor[j, :j]
        if rest[0] > COLLINEAR * information[j, j] + 1e-14 * events:
            factor[j:, j] = rest / np.sqrt(rest[0])
    return np.diag(factor) > 0


def _inverse(information: np.ndarray, identified: np.ndarray) -> np.ndarray:
    """Zero for the other columns. A direction whose information has faded is very uncertain."""
    block, inverse = np.ix_(identified, identified), np.zeros_like(information)
    values, vectors = np.linalg.eigh(information[block])
    inverse[block] = vectors / np.maximum(values, 1e-15 * values.max(initial=1)) @ vectors.T
    return inverse
