"""The client half of Newton's method: a likelihood's derivatives, summed over the rows.

A likelihood `by_row` gives each row's slope r and curvature W in η = Xβ + a_j + offset. Then the
client sends XᵀWX and Xᵀr for the slopes, and 1ᵀWX, 1ᵀW1 and 1ᵀr for each intercept a_j.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Name
from fedsim.data.rows import Rows, spans
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.metrics.ranking import runs
from fedsim.metrics.scores import assign_groups, score_clients
from fedsim.protocol.messages import GROUPED, Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.catalogue import COUNTS, GlmFamily, glm_model
from fedsim.stats.families import CAPPED_LOSS, FURTHER, OWN, Family, Response, log_choices
from fedsim.stats.likelihood import (
    Derivatives,
    Likelihood,
    Sample,
    Scored,
    named_likelihood,
    summed_by,
)

NUDGE = 1e-5  # of a parameter, for a derivative by differences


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
            "weights": "terms",
            "sandwich": "terms",
            "standardised": "terms",
            "proportional": "terms",
            "baseline": "terms",
        },
        rows_are_terms=True,
    )

    def train(self, request: Request, cohort: Cohort) -> Reply:
        rows = self._sample(request, cohort)
        value, gradient, curvature = self._derivatives(request, rows)
        if not self._likelihood.by_row:
            sums = {"deviance": -2 * value, "gradient": gradient, "curvature": curvature}
            if not self._likelihood.intercept:
                sums["total"] = rows.x.sum(0)
            return Reply(sums)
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
        """The scores' squares and products, by person and by client, and measures of the fit."""
        held = self._rows(cohort)
        rows, people = self._sample(request, cohort, held), people_of(held)
        values, residuals, weights = self._derivatives(request, rows)
        if isinstance(self._likelihood, Family):
            values = self._likelihood.log_density(rows.y, rows.linear(request["theta"]))
            values = rows.weights * values + choices_of(held, rows.y)
        pearson = (np.square(residuals) / np.maximum(weights, 1e-300)).sum()
        columns = _in_basis(request, rows)
        scores = summed_by(people, columns * residuals[:, None])
        residuals, firsts = summed_by(people, residuals[:, None])[:, 0], held.offsets[:-1]
        firsts = firsts if people is None else np.minimum.reduceat(people, firsts)
        totals = np.add.reduceat(np.column_stack([scores, residuals]), firsts)
        influences = np.column_stack([scores @ request["basis"].T, residuals])
        shares = np.add.reduceat(np.square(influences), firsts)
        sums = {
            "by_row": scores.T @ scores,
            "by_client": totals.T @ totals,
            "squared_shares": np.square(shares).sum(axis=0),
            "pearson": pearson,
            "log_density": values.sum(),
        }
        if (errors := request.options.get("errors", "model")) != "model":
            # Each person's or client's part of each slope's variance, under the model.
            parts = np.square(columns @ request["basis"].T) * weights[:, None]
            parts = summed_by(held.owners if errors == "cluster" else people, parts)
            sums["squared_parts"] = np.square(parts).sum(axis=0)
        terms = {"cross": scores * residuals[:, None], "own": np.square(residuals)}
        return self._reply(sums, terms, cohort, firsts)

    def sandwich(self, request: Request, cohort: Cohort) -> Reply:
        """For summed derivatives: the information, and the squares of the scores."""
        held, likelihood, theta = self._rows(cohort), self._likelihood, request["theta"]
        rows, errors = self._sample(request, cohort, held), request.options["errors"]
        assert isinstance(likelihood, Scored)
        sums = {"information": likelihood.information(theta, rows)}
        sums |= likelihood.measures(theta, rows)
        if errors != "model":
            scores = likelihood.scores(theta, rows) * np.reshape(rows.weights, (-1, 1))
            scores = summed_by(held.owners if errors == "cluster" else people_of(held), scores)
            sums["meat"] = scores.T @ scores
        return Reply(sums)

    def weights(self, request: Request, cohort: Cohort) -> Reply:
        return Reply(weight_sums(self._rows(cohort)))

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def separated(self, request: Request, cohort: Cohort) -> Reply:
        """Rows that are all but certain, and that the next step would make more so.

        At a finite optimum the step is nil beside η, however extreme a row is.
        """
        rows = self._sample(request, cohort)
        rise = rows.x @ request["theta_step"] + _for_each_row(request["intercepts_step"], cohort)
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
        width = width + 8 if self._likelihood.by_row else 4 * (width + 4) * self.site.schema.outputs
        return width * max(1, int(self.site.train.sizes.mean()))

    def _built_in(self) -> tuple[Likelihood, Response]:
        raise NotImplementedError

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self._built_in()[0] if self.likelihood is None else named_likelihood(self.likelihood)

    @cached_property
    def _response(self) -> Response:
        return self._built_in()[1] if self.likelihood is None else Response(self.site.schema, OWN)

    def _rows(self, cohort: Cohort) -> Rows:
        return by_stratum(self.site.train.of(cohort.index))

    def _sample(self, request: Request, cohort: Cohort, rows: Rows | None = None) -> Sample:
        rows = rows or self._rows(cohort)
        x = rows.x.reshape(len(rows.y), -1).astype(np.float64, copy=False)
        x = x * ~request["without"] if "without" in request.arrays else x
        offset = self._response.offset(rows)
        if self._likelihood.by_row:
            offset = offset + _for_each_row(request["intercepts"], cohort)
        elif self._likelihood.ones(self.site.schema):
            x = np.column_stack([x, np.ones(len(x))])
        return sample_of(rows, x, self._response.target(rows.y), offset)

    def _derivatives(self, request: Request, rows: Sample) -> Derivatives:
        if "even" in request.options:
            return np.zeros(len(rows.y)), np.zeros(len(rows.y)), np.ones(len(rows.y))
        value, gradient, curvature = found = self._unweighted(request, rows)
        if not (self._likelihood.by_row and np.ndim(rows.weights)):
            return found
        return rows.weights * value, rows.weights * gradient, rows.weights * curvature

    def _unweighted(self, request: Request, rows: Sample) -> Derivatives:
        """Summed derivatives have the weights already."""
        found = self._likelihood.derivatives(request["theta"], rows)
        if self.likelihood is None and self._likelihood.longest_step is None:
            return found
        return _checked(found, self._likelihood, len(request["theta"]), len(rows.y))

    def _are_separated(self, request: Request, rows: Sample, rise: np.ndarray) -> np.ndarray:
        values, slopes, _ = self._unweighted(request, rows)
        return (np.abs(values) < 1e-4) & (np.sign(slopes) * rise > 0.02)

    def _reply(self, sums: Arrays, terms: Arrays, cohort: Cohort, firsts: Any = None) -> Reply:
        """The `terms` are summed for each intercept. They are the rows', unless `firsts` differ."""
        if not self.sends_rows:
            firsts = [0]
        elif firsts is None:
            firsts = np.cumsum(cohort.sizes) - cohort.sizes
        own = {name: np.add.reduceat(values, firsts) for name, values in terms.items()}
        return Reply(sums, own) if self.sends_rows else Reply(sums | own)


def by_stratum(rows: Rows) -> Rows:
    """With each client's rows in the order of any strata."""
    if "stratum" not in rows.extra:
        return rows
    order = np.lexsort((rows.extra["stratum"], rows.owners))
    return replace(rows.at(order, np.ones_like(order)), offsets=rows.offsets)


def sample_of(rows: Rows, x: np.ndarray, y: np.ndarray, offset: Any = 0.0) -> Sample:
    """Of rows that are in the order of any strata."""
    extra, sizes = rows.extra, rows.sizes
    if "stratum" in extra:
        sizes = np.bincount(runs(rows.owners, extra["stratum"]))
    weights = extra.get("weight", 1.0) * extra.get("trials", 1.0)
    return Sample(x, offset, y, extra.get("time"), sizes, extra.get("entry"), weights)


def weight_sums(rows: Rows) -> dict[str, Any]:
    """The weights' sums and the number of people, and by treatment the covariates' sums."""
    sums: dict[str, Any] = {}
    if (people := people_of(rows)) is not None:
        sums["people"] = people.max() + 1
    if (weights := rows.extra.get("weight")) is not None:
        sums |= {"total": weights.sum(), "squares": weights @ weights}
        sums["fractional"] = int((weights % 1).any())
    if (columns := rows.extra.get("balanced")) is not None:
        arms = np.array([columns[:, 0] == 0, columns[:, 0] == 1], float)
        columns = np.column_stack([np.ones(len(columns)), columns[:, 1:]])
        sums |= {"plain": arms @ columns, "second": arms @ np.square(columns)}
        sums["weighted"] = arms * weights @ columns
    return sums


def people_of(rows: Rows) -> np.ndarray | None:
    """Numbered from 0, client after client. The same name at two clients is two people."""
    if (person := rows.extra.get("person")) is None:
        return None
    return pd.factorize(rows.owners * (person.max() + 1) + person)[0]


def choices_of(rows: Rows, shares: np.ndarray) -> np.ndarray | float:
    """What cbind() adds to each row's log-likelihood."""
    if "trials" not in rows.extra:
        return 0.0
    return rows.extra.get("weight", 1) * log_choices(shares, rows.extra["trials"])


def _for_each_row(intercepts: np.ndarray, cohort: Cohort) -> np.ndarray:
    """From one for all clients, or one for each."""
    return np.repeat(np.broadcast_to(intercepts, len(cohort)), cohort.sizes)


def _in_basis(request: Request, rows: Sample) -> np.ndarray:
    means = np.broadcast_to(request["means"], (len(rows.sizes), rows.x.shape[1]))
    return (rows.x - np.repeat(means, rows.sizes, axis=0)) @ request["basis"]


def _checked(found: Derivatives, likelihood: Likelihood, size: int, rows: int) -> Derivatives:
    """Where they overflow, they are those of a step that the server will take back."""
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
    family: GlmFamily = "auto"
    standardise: Name | None = None

    @property
    def sends_rows(self) -> bool:  # type: ignore[override]
        return self.site_intercepts

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        return replace(NewtonClient.declaration, reads_cells=self.standardise is not None)

    def standardised(self, request: Request, cohort: Cohort) -> Reply:
        """With everyone given each level in turn: the predictions' sums, and their gradients."""
        assert self.site.cells is not None and self.standardise is not None
        schema, rows = self.site.schema, self._sample(request, cohort)
        table = self.site.cells.x.take(spans(cohort.starts, cohort.sizes))
        each = []
        for level in schema.columns[self.standardise] or (0.0, 1.0):
            column = pd.Categorical([level] * len(table)) if isinstance(level, str) else level
            x = schema.encode_features(table.assign(**{self.standardise: column}))
            given = replace(rows, x=np.column_stack([x, rows.x[:, schema.inputs :]]))
            each.append(self._predictions(request["theta"], given))
        means, gradients, by_eta = map(np.array, zip(*each, strict=True))
        sums = {"means": means, "gradient": gradients, "weight": rows.total(np.ones(len(table)))}
        by_intercept = {"own_gradient": by_eta.T} if self._likelihood.by_row else {}
        return self._reply(sums, by_intercept, cohort)

    def _predictions(self, theta: np.ndarray, rows: Sample) -> tuple[np.ndarray, ...]:
        """Their sums for each class, the gradients by θ, and any slopes by η, by differences."""

        def predicted(theta: np.ndarray, shift: float = 0) -> np.ndarray:
            values = self._likelihood.predict(theta, replace(rows, offset=rows.offset + shift))
            return np.reshape(values, (len(rows.y), -1))

        if self._likelihood.by_row:
            slopes = rows.weights * (predicted(theta, NUDGE) - predicted(theta, -NUDGE))[:, 0]
            slopes /= 2 * NUDGE
            return rows.total(predicted(theta)), (slopes @ rows.x)[None], slopes
        nudges = NUDGE * np.eye(len(theta))
        rises = [rows.total(predicted(theta + each) - predicted(theta - each)) for each in nudges]
        return rows.total(predicted(theta)), np.transpose(rises) / (2 * NUDGE), np.zeros(0)

    def _built_in(self) -> tuple[Likelihood, Response]:
        return glm_model(self.site.schema, self.family)

    def _unweighted(self, request: Request, rows: Sample) -> Derivatives:
        if "from_counts" not in request.options:
            return super()._unweighted(request, rows)
        # Linearised about μ = y + 0.1, and not about η.
        eta, mean = rows.linear(request["theta"]), rows.y + 0.1
        value = self._response.family.deviance(rows.y, eta) / -2
        return value, rows.y - mean + mean * (np.log(mean) - eta), mean

    def _are_separated(self, request: Request, rows: Sample, rise: np.ndarray) -> np.ndarray:
        if self.likelihood is not None:
            return super()._are_separated(request, rows, rise)
        eta = rows.linear(request["theta"])
        # Of counts, only a zero can become certain.
        sign = (rows.y == 1) * (self.family not in COUNTS) * 1 - (rows.y == 0)
        return (sign * rise > 0.5 + 1e-4 * np.abs(eta)) & (sign * eta > 9)
