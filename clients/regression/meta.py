"""The client half of a meta-analysis: each client's own estimates, and their variances."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsim.base.settings import Count
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.catalogue import GlmFamily, any_model
from fedsim.stats.cox import Ties
from fedsim.stats.families import Response
from fedsim.stats.likelihood import Likelihood
from fedsim.stats.meta import OwnFit, summed

from .newton import NewtonClient, people_of


@dataclass(kw_only=True)
class MetaClient(NewtonClient):
    family: GlmFamily
    ties: Ties
    least_rows: Count

    sends_rows = True
    declaration = replace(
        NewtonClient.declaration,
        phases={"train": "terms", "weights": "terms", "not_counts": "target"},
        rows_are_terms=False,
        fits_alone=True,
    )

    def train(self, request: Request, cohort: Cohort) -> Reply:
        units = self._response.units
        layout = self._likelihood.layout(units)
        start = np.r_[np.zeros(layout.coefficients), [*self._likelihood.start(units).values()]]
        own = OwnFit(self._likelihood, layout, start)
        is_robust = request.options["errors"] != "model"
        estimates, variances = np.full((2, len(cohort), len(start)), np.nan)
        for place, number in enumerate(cohort.index):
            if cohort.sizes[place] < self.least_rows or number in self.site.withheld:
                continue
            held = self._rows(cohort[place : place + 1])
            rows = self._sample(request, cohort, held)
            count = held.extra["weight"].sum() if request.options["counts_weights"] else len(held.y)
            estimates[place], variances[place] = own.of(rows, count, is_robust, people_of(held))
        estimates += units.target_center * (np.array(layout.terms) == "intercept")
        return Reply(rows={"estimates": estimates, "variances": variances})

    @cached_property
    def _likelihood(self) -> Likelihood:
        return summed(self._built_in()[0])

    def _built_in(self) -> tuple[Likelihood, Response]:
        return any_model(self.site.schema, self.family, self.ties, self.likelihood)
