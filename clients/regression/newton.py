"""The client half of Newton's method: a likelihood's derivatives, summed over the rows.

A likelihood `by_row` gives each row's slope r and curvature W in η = Xβ + a_j + offset. Then the
client sends XᵀWX and Xᵀr for the slopes, and 1ᵀWX, 1ᵀW1 and 1ᵀr for each intercept a_j.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.rows import spans
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.metrics.ranking import concordant_pairs
from fedsim.metrics.scores import assign_groups, score_clients
from fedsim.protocol.messages import GROUPED, Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.cox import PartialLikelihood, Ties, moments
from fedsim.stats.families import CAPPED_LOSS, FURTHER, OWN, Family, FamilyName, Response
from fedsim.stats.likelihood import Derivatives, Likelihood, Sample, named_likelihood


@dataclass(kw_only=True)
class NewtonClient(Client):
    likelihood: Any = None  # a block that names the user's own

    declaration = Declaration(
        sends_moments=True,
        phases={
            "train": "terms",
            "magnified": "terms",
            "spread": "terms",
            "separated": "terms",
            "not_counts": "target",
            "concordance": "target",
        },
        rows_are_terms=True,
    )

    def train(self, request: Request, cohort: Cohort) -> Reply:
        rows = self._sample(request, cohort)
        value, gradient, curvature = self._derivatives(request, rows)
        if not self._likelihood.by_row:
            sums = {"deviance": -2 * value, "gradient": gradient, "curvature": curvature}
            return Reply(sums | ({} if self._likelihood.intercept else {"total": rows.x.sum(0)}))
        weighted = rows.x * curvature[:, None]
        sums = {
            "curvature": rows.x.T @ weighted,
            "gradient": rows.x.T @ gradient,
            "deviance": -2 * value.sum(),
        }
        terms = {"cross": weighted, "own_curvature": curvature, "own_gradient": gradient}
        return self._reply(sums, terms, cohort)

    def magnified(self, request: Request, cohort: Cohort) -> Reply:
        """The curvature again, about the intercepts' means and in a basis that keeps its digits."""
        rows = self._sample(request, cohort)
        z = _in_basis(request, rows)
        z *= np.sqrt(self._derivatives(request, rows)[2])[:, None]
        return Reply({"magnified": z.T @ z, "single": int(self.site.train.x.dtype != np.float64)})

    def spread(self, request: Request, cohort: Cohort) -> Reply:
        """The scores' squares and products, by row and by client, and measures of the fit."""
        rows = self._sample(request, cohort)
        values, residuals, weights = self._derivatives(request, rows)
        if isinstance(self._likelihood, Family):
            values = self._likelihood.log_density(rows.y, rows.linear(request["theta"]))
        scores = _in_basis(request, rows) * residuals[:, None]
        firsts = np.cumsum(cohort.sizes) - cohort.sizes
        totals = np.add.reduceat(np.column_stack([scores, residuals]), firsts)
        influences = np.column_stack([scores @ request["basis"].T, residuals])
        shares = np.add.reduceat(np.square(influences), firsts)
        sums = {
            "by_row": scores.T @ scores,
            "by_client": totals.T @ totals,
            "squared_shares": np.square(shares).sum(axis=0),
            "pearson": (np.square(residuals) / np.maximum(weights, 1e-300)).sum(),
            "log_density": values.sum(),
        }
        terms = {"cross": scores * residuals[:, None], "own": np.square(residuals)}
        return self._reply(sums, terms, cohort)

    def separated(self, request: Request, cohort: Cohort) -> Reply:
        """Rows that are all but certain, and that the next step would make more so.

        At a finite optimum the step is nil beside η, however extreme a row is.
        """
        rows = self._sample(request, cohort)
        own = np.broadcast_to(request["intercepts_step"], len(cohort))
        rise = rows.x @ request["theta_step"] + np.repeat(own, cohort.sizes)
        return Reply({"separated": np.count_nonzero(self._are_separated(request, rows, rise))})

    def score(self, request: Request, cohort: Cohort) -> Reply:
        if self.likelihood is None:
            return super().score(request, cohort)
        part, how = self.site.parts[request.options["part"]], request.options.get(GROUPED)
        groups = assign_groups(part, cohort.index, cohort.ids, how) if how else None
        shared, own = request["parameters"], self._own_parameters(request, cohort)
        further = request.arrays.get(FURTHER, np.zeros(0))
        response = Response.predicted_by(self._likelihood, self.site.schema, shared, further)
        parameters, rows = shared if own is None else own, part.of(cohort.index)
        return score_clients(self.site.model, parameters, rows, request, groups, response=response)

    def numbers_per_client(self, request: Request) -> int:
        width = self.site.schema.inputs
        width = width + 8 if self._likelihood.by_row else 4 * (width + 4)
        return width * max(1, int(self.site.train.sizes.mean()))

    def _built_in(self) -> tuple[Likelihood, Response]:
        raise NotImplementedError

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self._built_in()[0] if self.likelihood is None else named_likelihood(self.likelihood)

    @cached_property
    def _response(self) -> Response:
        return self._built_in()[1] if self.likelihood is None else Response(self.site.schema, OWN)

    def _sample(self, request: Request, cohort: Cohort) -> Sample:
        rows = self.site.train.of(cohort.index)
        x = rows.x.reshape(len(rows.y), -1).astype(np.float64, copy=False)
        offset = self._response.offset(rows)
        if self._likelihood.by_row:
            offset = offset + np.repeat(
                np.broadcast_to(request["intercepts"], len(cohort)), cohort.sizes
            )
        elif self._likelihood.ones(self.site.schema):
            x = np.column_stack([x, np.ones(len(x))])
        return Sample(x, offset, self._response.target(rows.y), rows.extra.get("time"), rows.sizes)

    def _derivatives(self, request: Request, rows: Sample) -> Derivatives:
        if "even" in request.options:
            return np.zeros(len(rows.y)), np.zeros(len(rows.y)), np.ones(len(rows.y))
        found = self._likelihood.derivatives(request["theta"], rows)
        if self.likelihood is None:
            return found
        return _checked(found, self._likelihood, len(request["theta"]), len(rows.y))

    def _are_separated(self, request: Request, rows: Sample, rise: np.ndarray) -> np.ndarray:
        values, slopes, _ = self._derivatives(request, rows)
        return (np.abs(values) < 1e-4) & (np.sign(slopes) * rise > 0.02)

    def _reply(self, sums: Arrays, terms: Arrays, cohort: Cohort) -> Reply:
        """The rows' `terms` are summed for each intercept."""
        firsts = np.cumsum(cohort.sizes) - cohort.sizes if self.sends_rows else np.array([0])
        own = {name: np.add.reduceat(values, firsts) for name, values in terms.items()}
        return Reply(sums, own) if self.sends_rows else Reply(sums | own)


def _in_basis(request: Request, rows: Sample) -> np.ndarray:
    means = np.broadcast_to(request["means"], (len(rows.sizes), rows.x.shape[1]))
    return (rows.x - np.repeat(means, rows.sizes, axis=0)) @ request["basis"]


def _checked(found: Derivatives, likelihood: Likelihood, size: int, rows: int) -> Derivatives:
    """A user's. Where they overflow, they are those of a step that the server will take back."""
    name, by_row = type(likelihood).__name__, likelihood.by_row
    value, gradient, curvature = arrays = [np.asarray(each, np.float64) for each in found]
    wanted = [(rows,)] * 3 if by_row else [(), (size,), (size, size)]
    if [each.shape for each in arrays] != wanted:
        raise InputError(
            f"{name}.derivatives must give a number, a vector as long as theta and a square "
            "matrix; or, with by_row = True, three arrays with a number for each row."
        )
    if not all(np.abs(each).sum() < CAPPED_LOSS for each in arrays):
        value = np.full_like(value, -CAPPED_LOSS / value.size)
        return value, np.zeros_like(gradient), np.zeros_like(curvature)
    if by_row and curvature.min() < -1e-9 * curvature.max():
        raise InputError(f"{name} gives a negative curvature. Give the expected information.")
    return value, gradient, curvature.clip(0) if by_row else curvature


@dataclass(kw_only=True)
class GlmClient(NewtonClient):
    site_intercepts: bool
    family: FamilyName = "auto"

    @property
    def sends_rows(self) -> bool:  # type: ignore[override]
        return self.site_intercepts

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def _built_in(self) -> tuple[Likelihood, Response]:
        response = Response(self.site.schema, self.family)
        return response.family, response

    def _derivatives(self, request: Request, rows: Sample) -> Derivatives:
        if "from_counts" not in request.options:
            return super()._derivatives(request, rows)
        # Linearised about μ = y + 0.1, and not about η.
        eta, mean = rows.linear(request["theta"]), rows.y + 0.1
        value = self._response.family.deviance(rows.y, eta) / -2
        return value, rows.y - mean + mean * (np.log(mean) - eta), mean

    def _are_separated(self, request: Request, rows: Sample, rise: np.ndarray) -> np.ndarray:
        if self.likelihood is not None:
            return super()._are_separated(request, rows, rise)
        eta = rows.linear(request["theta"])
        # Of counts, only a zero can become certain.
        sign = np.where(rows.y == 0, -1, 0) if self.family == "poisson" else 2 * rows.y - 1
        return (sign * rise > 0.5 + 1e-4 * np.abs(eta)) & (sign * eta > 9)


@dataclass(kw_only=True)
class CoxClient(NewtonClient):
    ties: Ties

    def train(self, request: Request, cohort: Cohort) -> Reply:
        reply, train = super().train(request, cohort), self.site.train
        reply.sums["events"] = np.sum(train.y[spans(cohort.starts, cohort.sizes)] == 1)
        return reply

    def concordance(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.site.parts[request.options["part"]].of(cohort.index)
        if not len(rows.y):
            return Reply({"concordant": 0, "pairs": 0})
        # Not a matrix product, whose rounding can tell equal rows apart.
        eta = (rows.x * request["slopes"]).sum(axis=1) + rows.extra.get("offset", 0)
        order = np.lexsort((-rows.extra["time"], rows.owners))
        time = -moments(rows.extra["time"][order], rows.owners)
        concordant, pairs = concordant_pairs(eta[order], time, rows.y[order] == 1, rows.owners)
        return Reply({"concordant": concordant, "pairs": pairs})

    def _built_in(self) -> tuple[Likelihood, Response]:
        return PartialLikelihood(self.ties), Response(self.site.schema)
