"""The client half of a mixed model. In a linear one, a client's y has the covariance σ²V.

With U = [X, y] and V = I + ZΛΛᵀZᵀ, it sends for each Λ that it is asked about

    S = UᵀV⁻¹U,   D = log det V,   and for their derivatives   A,  A⊗A,  B⊗B,  A⊗B⊗B

where A = ZᵀV⁻¹Z and B = ZᵀV⁻¹U. Its own effects are b = ΛΛᵀZᵀV⁻¹(y − Xβ).

With Z = QR and N = I + RΛΛᵀRᵀ, V⁻¹ = (I − QQᵀ) + QN⁻¹Qᵀ. Both parts are sums of squares, so no
digits cancel however much the clients differ.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Count
from fedsim.data.rows import Rows, padded
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.families import FamilyName, Response
from fedsim.stats.likelihood import Sample
from fedsim.stats.mixed_glm import MixedLikelihood
from fedsim.stats.moments import pack

from .newton import choices_of, sample_of


@dataclass(kw_only=True)
class MixedClient(Client):
    family: FamilyName = "auto"
    points: Count = 1

    largest_first = False
    declaration = Declaration(
        sends_moments=True,
        phases={"moments": "terms", "train": "terms", "pearson": "terms", "not_counts": "target"},
    )

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def moments(self, request: Request, cohort: Cohort) -> Reply:
        columns = self._columns(cohort)
        return Reply({"moments": columns.T @ columns})

    def pearson(self, request: Request, cohort: Cohort) -> Reply:
        model, rows, _ = self._generalised(request, cohort)
        return Reply({"pearson": model.pearson(request["theta"], rows)})

    def train(self, request: Request, cohort: Cohort) -> Reply:
        if "theta" in request.arrays:
            model, rows, held = self._generalised(request, cohort)
            value, gradient, curvature = model.derivatives(request["theta"], rows)
            at_zero = model.family.log_density(rows.y, 0 * rows.y)
            at_zero += model.family.deviance(rows.y, 0 * rows.y) / 2
            sums = {"deviance": -2 * value, "gradient": gradient, "curvature": curvature}
            sums["saturated"] = rows.total(at_zero) + np.sum(choices_of(held, rows.y))
            return Reply(sums)
        r, c, within = self._split(cohort, request["to_z"], request["to_u"])
        each = [_sums(r, c, within, factor) for factor in request["factors"]]
        return Reply({name: np.array([sums[name] for sums in each]) for name in each[0]})

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        if "theta" in request.arrays:
            (model, rows, _), theta = self._generalised(request, cohort), request["theta"]
            effects = model.modes(theta, rows) @ model.factor(theta).T
            return request["parameters"] + effects @ model.to_z.T
        shared, to_z, factor = request["parameters"], request["to_z"], request["factor"]
        r, residuals, _ = self._split(cohort, to_z, np.append(-shared, 1)[:, None])
        r, residuals, _ = _whitened(r, residuals, factor)
        effects = (r.mT @ residuals)[..., 0] @ factor @ factor.T
        return shared + effects @ to_z[:-1].T

    def numbers_per_client(self, request: Request) -> int:
        width = self.site.schema.inputs + 2
        q = request["to_z"].shape[1] if "to_z" in request.arrays else 1
        each_row = width + 4 * (q * q + self.points) * ("theta" in request.arrays)
        return each_row * max(1, int(self.site.train.sizes.mean())) + width * q**3

    @cached_property
    def _response(self) -> Response:
        return Response(self.site.schema, self.family)

    def _generalised(
        self, request: Request, cohort: Cohort
    ) -> tuple[MixedLikelihood, Sample, Rows]:
        rows, response = self.site.train.of(cohort.index), self._response
        ones = np.ones((len(rows.y), int(self.site.schema.has_intercept)))
        x, y = np.column_stack([rows.x, ones]), response.target(rows.y).astype(np.float64)
        is_correlated = "uncorrelated" not in request.arrays
        model = MixedLikelihood(response.family, request["to_z"], self.points, is_correlated)
        return model, sample_of(rows, x, y, response.offset(rows)), rows

    def _columns(self, cohort: Cohort) -> np.ndarray:
        """The encoded columns, a column of ones, and y. Z and U are combinations of these."""
        rows = self.site.train.of(cohort.index)
        y = rows.y - rows.extra.get("offset", 0) / self.site.schema.target_scale
        return np.column_stack(
            [rows.x.reshape(len(y), self.site.schema.inputs), np.ones(len(y)), y]
        )

    def _split(self, cohort: Cohort, to_z: np.ndarray, to_u: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each client's R and QᵀU, and the cohort's sum of Uᵀ(I − QQᵀ)U."""
        columns, q, width = self._columns(cohort), to_z.shape[1], to_u.shape[1]
        z, u = columns @ to_z, columns @ to_u
        r, c = np.zeros((len(cohort), q, q)), np.zeros((len(cohort), q, width))
        within, starts = np.zeros((width, width)), np.cumsum(cohort.sizes) - cohort.sizes
        for clients, index, real in padded(starts, cohort.sizes, q + width):
            basis, root = np.linalg.qr(z[index] * real[..., None])
            own = u[index] * real[..., None]
            along = basis.mT @ own
            r[clients, : root.shape[1]], c[clients, : root.shape[1]] = root, along
            across = (own - basis @ along).reshape(-1, width)
            within += across.T @ across
        return r, c, within


def _whitened(r: np.ndarray, c: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, ...]:
    """L⁻¹R, L⁻¹C and the sum of log det N, where N = LLᵀ."""
    identity = np.broadcast_to(np.eye(len(factor)), r.shape)
    lower = np.asarray(np.linalg.qr(np.concatenate([(r @ factor).mT, identity], 1), "r")).mT
    inverse = np.linalg.inv(lower)
    return inverse @ r, inverse @ c, np.log(np.square(lower.diagonal(0, 1, 2))).sum()


def _sums(r: np.ndarray, c: np.ndarray, within: np.ndarray, factor: np.ndarray) -> Arrays:
    r, c, log_det = _whitened(r, c, factor)
    a, b = pack(r.mT @ r), (r.mT @ c).reshape(len(r), -1)
    between = c.reshape(-1, len(within))
    return {
        "S": within + between.T @ between,
        "D": log_det,
        "A": a.sum(axis=0),
        "AA": a.T @ a,
        "BB": b.T @ b,
        "ABB": np.array([(entry * b.T) @ b for entry in a.T]),
    }
