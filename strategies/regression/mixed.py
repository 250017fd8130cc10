"""A mixed model, grouped by client. Its target decides whether it is a linear one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field, StrictBool

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Names
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.catalogue import check_target
from fedsim.stats.families import FamilyName, Gaussian, Response

from .afterwards import Regression
from .mixed_glm import MixedGlm
from .mixed_linear import LinearMixed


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
        title = "Variances between clients" + ", and of rows" * self._is_linear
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
        if self.points > 1 if self._is_linear else self.reml is True:
            key = "points" if self._is_linear else "reml"
            raise InputError(f"strategy.{key} has no effect on this family. Leave it out.")
        self._method.check()

    @property
    def _is_linear(self) -> bool:
        return isinstance(Response(self.federation.schema, self.family).family, Gaussian)

    @cached_property
    def _method(self) -> Regression:
        keys: Any = {"against": self.against, "contrast": self.contrast}
        if self._is_linear:
            method: Regression = LinearMixed(reml=bool(self.reml), **keys)
        else:
            method = MixedGlm(family=self.family, points=self.points, **keys)
        method.federation = self.federation
        return method
