"""The client half of federated Newton steps for a generalised linear model.

With η = Xβ + a_j + offset, the mean μ(η), the weights W = μ′(η) and the residuals r = y − μ, it
sends the curvature XᵀWX and gradient Xᵀr of the slopes, and for the intercept 1ᵀWX, 1ᵀW1 and 1ᵀr.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.families import FamilyName, Response


@dataclass(kw_only=True)
class GlmClient(Client):
    site_intercepts: bool
    family: FamilyName = "auto"

    declaration = Declaration(sends_moments=True)

    @property
    def sends_rows(self) -> bool:  # type: ignore[override]
        return self.site_intercepts

    def train(self, request: Request, cohort: Cohort) -> Reply:
        x, y, eta = self._predict(request, cohort)
        residuals, weights = self._working(request, y, eta)
        weighted = x * weights[:, None]
        sums = {
            "curvature": x.T @ weighted,
            "gradient": x.T @ residuals,
            "deviance": self._response.family.deviance(y, eta).sum(),
        }
        terms = {"cross": weighted, "own_curvature": weights, "own_gradient": residuals}
        return self._reply(sums, terms, cohort)

    def magnified(self, request: Request, cohort: Cohort) -> Reply:
        """The curvature again, about the intercepts' means and in a basis that keeps its digits."""
        x, y, eta = self._predict(request, cohort)
        z = self._in_basis(request, cohort, x)
        z *= np.sqrt(self._working(request, y, eta)[1])[:, None]
        return Reply({"magnified": z.T @ z, "single": int(self.site.train.x.dtype != np.float64)})

    def spread(self, request: Request, cohort: Cohort) -> Reply:
        """The scores' squares and products, by row and by client, and measures of the fit."""
        x, y, eta = self._predict(request, cohort)
        residuals, weights = self._working(request, y, eta)
        scores = self._in_basis(request, cohort, x) * residuals[:, None]
        firsts = np.cumsum(cohort.sizes) - cohort.sizes
        totals = np.add.reduceat(np.column_stack([scores, residuals]), firsts)
        influences = np.column_stack([scores @ request["basis"].T, residuals])
        shares = np.add.reduceat(np.square(influences), firsts)
        sums = {
            "by_row": scores.T @ scores,
            "by_client": totals.T @ totals,
            "squared_shares": np.square(shares).sum(axis=0),
            "pearson": (np.square(residuals) / np.maximum(weights, 1e-300)).sum(),
            "log_density": self._response.family.log_density(y, eta).sum(),
        }
        terms = {"cross": scores * residuals[:, None], "own": np.square(residuals)}
        return self._reply(sums, terms, cohort)

    def separated(self, request: Request, cohort: Cohort) -> Reply:
        """Rows that are all but certain, and that the next step would make more so.

        At a finite optimum the step is nil beside η, however extreme a row is.
        """
        x, y, eta = self._predict(request, cohort)
        own = np.broadcast_to(request["intercepts_step"], len(cohort))
        rise = x @ request["slopes_step"] + np.repeat(own, cohort.sizes)
        # Of counts, only a zero can become certain.
        sign = np.where(y == 0, -1, 0) if self.family == "poisson" else 2 * y - 1
        rising = sign * rise > 0.5 + 1e-4 * np.abs(eta)
        return Reply({"separated": np.count_nonzero(rising & (sign * eta > 9))})

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def numbers_per_client(self, request: Request) -> int:
        return (self.site.schema.inputs + 8) * max(1, int(self.site.train.sizes.mean()))

    @cached_property
    def _response(self) -> Response:
        return Response(self.site.schema, self.family)

    def _predict(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, ...]:
        """X, y and η."""
        rows = self.site.train.of(cohort.index)
        x = rows.x.reshape(len(rows.y), -1).astype(np.float64, copy=False)
        intercepts = np.broadcast_to(request["intercepts"], len(cohort))
        eta = x @ request["slopes"] + np.repeat(intercepts, cohort.sizes)
        return x, self._response.target(rows.y), eta + self._response.offset(rows)

    def _working(
        self, request: Request, y: np.ndarray, eta: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """r and W."""
        if "even" in request.options:
            return np.zeros(len(y)), np.ones(len(y))
        if "from_counts" in request.options:  # linearised about μ = y + 0.1, and not about η
            mean = y + 0.1
            return y - mean + mean * (np.log(mean) - eta), mean
        return self._response.family.residuals_and_weights(y, eta)

    def _in_basis(self, request: Request, cohort: Cohort, x: np.ndarray) -> np.ndarray:
        means = np.broadcast_to(request["means"], (len(cohort), x.shape[1]))
        return (x - np.repeat(means, cohort.sizes, axis=0)) @ request["basis"]

    def _reply(self, sums: Arrays, terms: Arrays, cohort: Cohort) -> Reply:
        """The rows' `terms` are summed for each intercept."""
        firsts = np.cumsum(cohort.sizes) - cohort.sizes if self.site_intercepts else np.array([0])
        own = {name: np.add.reduceat(values, firsts) for name, values in terms.items()}
        return Reply(sums, own) if self.site_intercepts else Reply(sums | own)
