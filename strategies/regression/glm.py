"""Linear, logistic or Poisson regression, or that of a user's likelihood, by Newton's method."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import CAPPED_LOSS, OWN, FamilyName, Response
from fedsim.stats.likelihood import Likelihood

from .newton import Newton, rows_used

MOST_COLUMNS = 4000


@dataclass(kw_only=True)
class Glm(Newton):
    site_intercepts: bool
    family: FamilyName = "auto"
    errors: Literal["model", "robust", "cluster"] = "model"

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
        return super().initial_state()

    def request(self, state: Arrays) -> Request:
        request = super().request(state)
        return replace(request, options={"from_counts": True}) if self._starts(state) else request

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not self._starts(state):
            return super().update(state, reply)
        point = self._step(state, reply)  # not downhill from zero, so only an absurd one is halved
        return state | {"point": point, "step": point, "deviance": np.array(CAPPED_LOSS)}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        if self._own:
            return super().metrics(state, reply)
        return {"deviance": reply["deviance"] * self._response.units.target_scale**2}

    def report(self, state: Arrays) -> Report:
        federation = self.federation
        fit = self._fit(state, federation.ask(self._about("train", state["point"])), self.errors)
        family = type(self._own).__name__ if self._own else self._response.family.name
        fit.statistics |= {"family": family, "errors": self.errors} | rows_used(federation)
        title = title_of(self._response) + (f", by {family}" if self._own else "")
        title += "" if self.errors == "model" else f", with {self.errors} errors"
        return Report(**fit.report(title, shown_last=federation.population * self.site_intercepts))

    def _built_in(self) -> tuple[Likelihood, Response]:
        response = Response(self.federation.schema, self.family)
        return response.family, response

    @property
    def _by_site(self) -> bool:
        return self.site_intercepts

    def _starts(self, state: Arrays) -> bool:
        """Counts may be far from e⁰, so their first round fits the logs of the counts instead."""
        return self.family == "poisson" and bool(np.isinf(state["deviance"]))

    def check(self) -> None:
        schema = self.federation.schema
        self.federation.require_linear("glm")
        super().check()
        self._response.check("glm")
        if self._own and self.family != "auto":
            raise InputError("strategy.likelihood takes the place of strategy.family. Give one.")
        if not self._model.by_row and (self.site_intercepts or self.errors != "model"):
            raise InputError(
                "strategy.site_intercepts and strategy.errors need a likelihood that has "
                "by_row = True. Leave them out."
            )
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


def title_of(response: Response) -> str:
    target, classes = response.schema.target, response.schema.classes
    if response.name == OWN:
        return f"Regression of {target}" + (f" being {classes[1]}" if classes else "")
    if response.family.name == "poisson":
        return f"Log of the mean count of {target}"
    if response.family.name == "binomial" and classes:
        return f"Log-odds that {target} is {classes[1]}, not {classes[0]}"
    return f"Regression of {target}"
