"""Cox regression with a baseline hazard for each client: the pooled fit, stratified by client.

The model's formulas are in `fedsim.stats.cox`.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Request
from fedsim.stats.cox import PartialLikelihood, Ties
from fedsim.stats.families import Response
from fedsim.stats.likelihood import Likelihood

from .newton import Newton

MOST_COLUMNS = 2000
CODINGS = (["0", "1"], ["1", "2"], ["false", "true"], ["no", "yes"])  # censored, and an event


@dataclass(kw_only=True)
class Cox(Newton):
    ties: Ties

    declaration = Declaration(formula_parts=("Surv", "strata", "offset"))
    aliased_if = "constant within each client's risk sets"

    def report(self, state: Arrays) -> Report:
        federation, schema = self.federation, self.federation.schema
        reply = federation.ask(self.request(state))
        fit, events = self._fit(state, reply), int(reply["events"])
        concordances = {
            f"{part}_concordance".removeprefix("train_"): self._concordance(state, part)
            for part, sizes in federation.sizes.items()
            if sizes.any() and fit.ratio == "hazard_ratio"  # or a high η needn't mean a short time
        }
        event = f"{schema.target} is {(schema.classes or [])[-1]}"
        if self._own:
            title = f"Time until {event}, by {type(self._own).__name__}"
        else:
            title = f"Hazard that {event}, within clients"
            fit.statistics["null_log_likelihood"] = self._at_start["deviance"] / -2
        title += f": {events:,} events in {self.federation.rows:,} rows"
        title += "".join(f", {k} {v:.3f}" for k, v in concordances.items() if v is not None)
        fit.statistics |= {**concordances, "events": events, "rows_used": self.federation.rows}
        return Report(**fit.report(title))

    def _built_in(self) -> tuple[Likelihood, Response]:
        return PartialLikelihood(self.ties), Response(self.federation.schema)

    def _concordance(self, state: Arrays, part: str) -> float | None:
        slopes = state["point"][: self.federation.schema.inputs]
        request = Request("concordance", {"slopes": slopes}, options={"part": part})
        # Clients without such rows too, as a secure sum needs everyone.
        reply = self.federation.ask(request, np.arange(len(self.federation.names)))
        return reply["concordant"] / reply["pairs"] if reply["pairs"] else None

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
        super().check()
        if self._own and self.ties != "efron":
            raise InputError("strategy.ties has no effect on strategy.likelihood. Leave it out.")
        if not 0 < schema.inputs <= MOST_COLUMNS:
            raise InputError(
                f"strategy=cox takes 1 to {MOST_COLUMNS:,} columns, not {schema.inputs:,}. "
                "Change the terms of data.formula."
            )
        # The usual scores take the event for a class, and would ignore how long a row was watched.
        federation.scored = np.zeros_like(federation.scored)
