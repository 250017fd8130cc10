"""A mixed model, grouped by client. Its target decides whether it is a linear one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field, StrictBool

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Names
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.catalogue import check_target
from fedsim.stats.families import FamilyName, Gaussian, Poisson, Proportion, Response
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood
from fedsim.stats.mixed_glm import MixedLikelihood

from .by_row import overdispersion
from .glm import check_counts, linear_model, title_of
from .inference import Regression
from .mixed_linear import (
    LinearMixed,
    are_correlated,
    check_uncorrelated,
    design,
    fixed_terms,
    random_statistics,
    random_terms,
    warnings_of_variances,
)
from .newton import Newton, rows_used


@dataclass(kw_only=True)
class Mixed(Strategy):
    reml: StrictBool | Literal["auto"]
    family: FamilyName = "auto"
    points: Annotated[Count, Field(le=50)] = 1
    against: str | None = None
    contrast: Names | None = None

    needs_every_client = True
    declaration = Declaration(formula_parts=("random", "no intercept", "offset", "cbind"))

    def initial_state(self) -> Arrays:
        return self._method.initial_state()

    def request(self, state: Arrays) -> Request:
        return self._method.request(state)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        return self._method.update(state, reply)

    def finished(self, state: Arrays) -> bool:
        return self._method.finished(state)

    def fitted(self, state: Arrays) -> Arrays:
        return self._method.fitted(state)

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return self._method.metrics(state, reply)

    def report(self, state: Arrays) -> Report:
        report = self._method.report(state)
        spread = pd.DataFrame(report.result["variances"].items(), columns=["term", "variance"])
        title = "Variances between clients" + (", and of rows" if self._is_linear else "")
        report.shown[title] = spread.assign(std_dev=spread["variance"] ** 0.5)
        return report

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        federation.require_linear("mixed")
        check_target(schema, self.family, "mixed", is_ordered=False)
        if self._is_linear and schema.classes is not None:
            raise InputError(
                f"{schema.target} has two classes. To fit them as numbers, set "
                "data.task=regression in place of strategy.family=gaussian."
            )
        if not 1 < federation.population <= federation.rows - self._is_linear:
            raise InputError(
                "strategy=mixed needs two clients or more, and one with several rows, to tell the "
                "clients' variance from the rows'. Check data.client, or use strategy=glm."
            )
        key, is_set = (
            ("points", self.points > 1) if self._is_linear else ("reml", self.reml is True)
        )
        if is_set:
            raise InputError(f"strategy.{key} has no effect on this family. Leave it out.")
        check_uncorrelated(federation)
        self._method.check()

    @property
    def _is_linear(self) -> bool:
        return isinstance(Response(self.federation.schema, self.family).family, Gaussian)

    @cached_property
    def _method(self) -> Regression:
        if self._is_linear:
            method: Regression = LinearMixed(reml=bool(self.reml))
        else:
            method = MixedGlm(family=self.family, points=self.points)
        method.against, method.contrast = self.against, self.contrast
        method.federation = self.federation
        return method


# -- A logistic or Poisson one, by Newton's method on `fedsim.stats.mixed_glm`'s likelihood.
#
# As in lme4's glmer, the errors come from the curvature over all the parameters.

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
        own = self._about("train", state["point"]).arrays
        return linear_model(self._response, self.family, state["point"]) | own

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"log_likelihood": reply["saturated"] - reply["deviance"] / 2}

    def estimates(self, state: Arrays) -> Fit:
        federation, model = self.federation, self._model
        assert isinstance(model, MixedLikelihood)
        reply = federation.ask(self.request(state))
        whole = self._fit(state, reply)
        fixed = slice(len(fixed_terms(federation.schema)))
        covariance = np.asarray(whole.covariance)[fixed, fixed]
        fit = Fit(whole.terms[fixed], whole.estimates[fixed], covariance, ratio=model.family.ratio)
        axes, lengths, _ = np.linalg.svd(model.factor(state["point"]))
        factor = self._design["to_z"] @ (axes * np.where(lengths < ZERO, 0, lengths))
        random = random_statistics(self._response.units, factor, model.is_correlated)
        singular = bool(lengths[-1] < ZERO)
        fit.statistics = whole.statistics | self.metrics(state, reply) | random
        fit.statistics |= {"singular": singular, "family": model.family.name, "points": self.points}
        fit.statistics |= rows_used(federation)
        fit.warnings = whole.warnings
        fit.warnings += warnings_of_variances(federation, random["variances"], singular)
        if type(model.family) in (Poisson, Proportion):
            pearson, taken = federation.ask(self._about("pearson", state["point"]))["pearson"]
            remedy = "Use strategy=glm with strategy.errors=cluster or robust."
            freedom = federation.rows - taken - len(fit.terms)
            fit.warnings += overdispersion(model.family, pearson, freedom, remedy)
        how = "Laplace's method" if self.points == 1 else f"quadrature at {self.points} points"
        fit.title = f"{title_of(self._response)}, within a client, by {how}"
        return fit

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        effects = len(random_terms(schema))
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
        is_correlated = are_correlated(self.federation)
        return MixedLikelihood(response.family, self._to_z, self.points, is_correlated), response

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        apart = {} if are_correlated(self.federation) else {"uncorrelated": np.ones(1)}
        return Request(phase, {"theta": point, "to_z": self._to_z} | apart)

    @property
    def _to_z(self) -> np.ndarray:
        """Without the row for y, which no random term uses."""
        return self._design["to_z"][:-1]

    @cached_property
    def _design(self) -> Arrays:
        with self.federation.channel.uncounted():
            moments = self.federation.ask(Request("moments"))["moments"]
        return design(self.federation, moments, self.without)

    @cached_property
    def _left_out(self) -> np.ndarray:
        """With the columns that have only a random effect."""
        left_out, count = np.zeros(len(self._start), bool), self._layout.coefficients
        left_out[self._layout.order[:count]] = ~self._design["kept"][-count:]
        return left_out
