"""A mixed logistic or Poisson model, by Newton's method on `fedsim.stats.mixed_glm`'s likelihood.

As in lme4's glmer, the errors come from the curvature over all the parameters.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import FamilyName, Response
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood
from fedsim.stats.mixed_glm import MixedLikelihood

from .afterwards import Regression
from .glm import check_counts, linear_model, title_of
from .mixed_linear import design, fixed_terms, random_statistics, warnings_of_variances
from .newton import Newton, rows_used

MOST_PARAMETERS = 300
ZERO = 1e-4  # a smaller deviation of the clients' effects on η is none


@dataclass(kw_only=True)
class MixedGlm(Newton):
    family: FamilyName
    points: int

    def initial_state(self) -> Arrays:
        check_counts(self.federation, self.family)
        return super().initial_state()

    def fitted(self, state: Arrays) -> Arrays:
        """The fixed effects, and what a client needs to add its own."""
        own = {"theta": state["point"], "to_z": self._design["to_z"][:-1]}
        return linear_model(self._response, self.family, state["point"]) | own

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"log_likelihood": reply["saturated"] - reply["deviance"] / 2}

    def estimates(self, state: Arrays) -> Fit:
        federation, model = self.federation, self._model
        assert isinstance(model, MixedLikelihood)
        reply = federation.ask(self.request(state))
        whole = self._fit(state, reply)
        fixed = slice(len(fixed_terms(federation.schema)))
        fit = Fit(
            whole.terms[fixed], whole.estimates[fixed], np.asarray(whole.covariance)[fixed, fixed]
        )
        axes, lengths, _ = np.linalg.svd(model.factor(state["point"]))
        factor = self._design["to_z"] @ (axes * np.where(lengths < ZERO, 0, lengths))
        random, singular = random_statistics(self._response.units, factor), bool(lengths[-1] < ZERO)
        fit.statistics = whole.statistics | self.metrics(state, reply) | random
        fit.statistics |= {"singular": singular, "family": model.family.name, "points": self.points}
        fit.statistics |= rows_used(federation)
        fit.warnings = whole.warnings
        fit.warnings += warnings_of_variances(federation, random["variances"], singular)
        how = "Laplace's method" if self.points == 1 else f"quadrature at {self.points} points"
        fit.title = f"{title_of(self._response)}, within a client, by {how}"
        fit.ratio = model.family.ratio
        return fit

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        effects = len(schema.random_terms or "1")
        if self.points > 1 and effects > 1:
            raise InputError(
                "Quadrature is for one random term. Leave strategy.points out, or keep one."
            )
        if schema.inputs + effects**2 > MOST_PARAMETERS:
            raise InputError(
                f"A mixed logistic or Poisson model takes about {MOST_PARAMETERS} parameters. "
                "Use fewer columns, or fewer random terms."
            )
        if federation.population == federation.rows and schema.classes:
            raise InputError("Each client has one row, so their variance can't be told. Use glm.")
        Regression.check(self)

    def _built_in(self) -> tuple[Likelihood, Response]:
        response = Response(self.federation.schema, self.family)
        return MixedLikelihood(response.family, self._design["to_z"][:-1], self.points), response

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        return Request(phase, {"theta": point, "to_z": self._design["to_z"][:-1]})

    @cached_property
    def _design(self) -> Arrays:
        with self.federation.channel.uncounted():
            moments = self.federation.ask(Request("moments"))["moments"]
        return design(self.federation.schema, moments, self.without)

    @cached_property
    def _left_out(self) -> np.ndarray:
        """With the columns that have only a random effect."""
        left_out, layout = np.zeros(len(self._start), bool), self._layout
        left_out[layout.order[: layout.coefficients]] = ~self._design["kept"][
            -layout.coefficients :
        ]
        return left_out
