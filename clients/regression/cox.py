"""The client half of Cox regression, beyond the derivatives: pairs, the test and baselines."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data.rows import spans
from fedsim.method.declaration import Declaration
from fedsim.metrics.ranking import concordant_pairs
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.cox import PartialLikelihood, RiskSets, Ties, Timeline
from fedsim.stats.curves import Times
from fedsim.stats.families import Response
from fedsim.stats.likelihood import Likelihood, summed_by

from .gathering import placed, survival_columns
from .newton import NewtonClient, by_stratum, people_of, sample_of


@dataclass(kw_only=True)
class CoxClient(NewtonClient):
    ties: Ties
    times: Times | None = None

    @property
    def sends_rows(self) -> bool:  # type: ignore[override]
        return bool(self.times)

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        return replace(NewtonClient.declaration, baselines=tuple(self.times or ()))

    def train(self, request: Request, cohort: Cohort) -> Reply:
        reply, train = super().train(request, cohort), self.site.train
        reply.sums["events"] = np.sum(train.y[spans(cohort.starts, cohort.sizes)] == 1)
        return reply

    def concordance(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.site.parts[request.options["part"]].of(cohort.index)
        if "stratum" in rows.extra:  # held-out rows may have a level that training lacked
            rows = by_stratum(rows.where(~np.isnan(rows.extra["stratum"])))
        if not len(rows.y):
            return Reply({"concordant": 0, "pairs": 0})
        # Not a matrix product, whose rounding can tell equal rows apart.
        eta = (rows.x * request["slopes"]).sum(axis=1) + rows.extra.get("offset", 0)
        line = Timeline(sample_of(rows, rows.x, rows.y))

        def among(chosen: np.ndarray) -> np.ndarray:
            if not chosen.any():
                return np.array([0, 0])
            columns = (eta[line.row], -line.moment, line.event, line.stratum)
            return np.array(concordant_pairs(*(each[chosen] for each in columns)))

        found = among(line.sign > 0)
        if "entry" in rows.extra:  # less the pairs with a row that hadn't entered yet
            found = found - among(line.event | (line.sign < 0)) + among(line.event)
        return Reply({"concordant": found[0], "pairs": found[1]})

    def proportional(self, request: Request, cohort: Cohort) -> Reply:
        """The derivatives by the coefficients of the columns times g(t).

        Given the `lever` of the fitted coefficients on them, it is their scores' squares instead.
        """
        held = self._rows(cohort)
        rows = self._sample(request, cohort, held)
        sets = RiskSets(request["theta"], rows, self.ties)
        g = np.minimum.reduceat(sets.time, sets.firsts)[sets.at]
        if "times" in request.arrays:
            if self.site.least_rows > 1:  # a step function could pick out one person's event
                raise InputError("It tests proportional hazards only against the time itself.")
            g = request["g"][np.searchsorted(request["times"], g, "right") - 1]
        if "lever" in request.arrays:
            scores = sets.scores(g) - sets.scores() @ request["lever"].T
            scores = summed_by(people_of(held), scores * np.reshape(rows.weights, (-1, 1)))
            return Reply({"meat": scores.T @ scores})
        sums = {"first": sets.information(g), "second": sets.information(g * g)}
        return Reply(sums | {"gradient": sets.gradient(g)})

    def baseline(self, request: Request, cohort: Cohort) -> Reply:
        """By client, stratum and time: the cumulative hazard, its variance, and Σ hazard · m."""
        held, theta, times = self._rows(cohort), request["theta"], self.times or []
        rows = self._sample(request, cohort, held)
        sets = RiskSets(theta, rows, self.ties)
        origin = sets.origin[sets.event]
        each = np.exp(-sets.level[sets.at] - origin @ theta - request["bias"]) / sets.s
        terms = np.column_stack([np.ones(len(each)), each, sets.m + origin])
        if request.options.get("robust"):  # an event of weight w adds w² to the variance, not w
            terms[:, 1] *= np.square(sets.case[sets.event]) / sets.share
        count = prod(map(len, self.site.schema.strata.values()))
        cells = (held.owners * count + held.extra.get("stratum", 0)).astype(np.int64)
        sums = np.zeros((len(cohort) * count, len(times) + 1, terms.shape[1]))
        places = cells[sets.row[sets.event]], np.searchsorted(times, sets.time[sets.event])
        np.add.at(sums, places, (sets.share * each)[:, None] * terms)
        sums, last = np.cumsum(sums, axis=1)[:, :-1], np.full(len(sums), -np.inf)
        np.maximum.at(last, cells, rows.time)
        sums[last[:, None] < times] = np.nan  # nobody was followed so long
        return Reply(rows={"baseline": sums.reshape(len(cohort), -1)})

    def _every_row(self, request: Request, cohort: Cohort) -> Reply:
        return placed(request, cohort, *survival_columns(self.site.train.of(cohort.index)))

    def _built_in(self) -> tuple[Likelihood, Response]:
        return PartialLikelihood(self.ties), Response(self.site.schema)
