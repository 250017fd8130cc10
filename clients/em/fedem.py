"""The E-step of federated EM for mixtures of regressions (Tao, Chandak, Kulkarni 2024).

A reply has Σ_j w_jk M_j and Σ_j w_jk for each component in use, and each fit's log-likelihood,
where w_jk is client j's posterior and M_j its moments: see fedsim/stats/mixture.py.

For binary and count targets, w_jk ∝ π_k Π_i p(y_i | η_ik), and the sums come from the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.rows import Rows, take
from fedsim.data.schema import Schema
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.method.node_data import NodeData
from fedsim.metrics.scores import assign_groups, score_clients
from fedsim.models.settings import LinearModel
from fedsim.protocol.messages import GROUPED, Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.families import (
    GROUPS,
    POSTERIOR,
    PRIOR,
    Family,
    FamilyName,
    Response,
    mixed_outputs,
)
from fedsim.stats.mixture import GaussianClients, in_use, louis_sums, posteriors
from fedsim.stats.moments import client_moments, unpack
from fedsim.stats.roots import client_roots, symmetric_roots

# -- What federated EM needs of the rows themselves, where second moments don't suffice.
#
# With Z = [X, 1], η = Zθ_k + offset, the residuals r = y − μ(η) and the weights W = V(μ), client j
# has in group k the score g_jk = Zᵀr and the curvature H_jk = ZᵀWZ, each over σ_k² if gaussian.

BLOCK = 2**18  # components × rows that are computed at once


@dataclass(frozen=True)
class Design:
    """A cohort's rows. `theta` has a row for each component, and `posterior` too."""

    family: Family
    rows: Rows
    z: np.ndarray
    offset: np.ndarray | float

    @classmethod
    def of(cls, response: Response, rows: Rows) -> "Design":
        x = rows.x.reshape(len(rows.y), -1)
        z = np.column_stack([x, np.ones(len(x))])
        decoded = replace(rows, y=response.target(rows.y))
        return cls(response.family, decoded, z, response.offset(rows))

    def log_densities(self, theta: np.ndarray) -> np.ndarray:
        """log p(client j's rows | θ_k), as (components, clients)."""
        y = self.rows.y
        return np.concatenate(
            [self._by_client(self.family.log_density(y, eta)) for _, eta in self._blocks(theta)]
        )

    def newton_sums(self, theta: np.ndarray, posterior: np.ndarray) -> Arrays:
        """Σ_j w_jk g_jk, and Σ_j w_jk H_jk as its upper triangle."""
        z, gradients, curvatures = self.z, [], []
        for block, eta in self._blocks(theta):
            residuals, weights = self.family.residuals_and_weights(self.rows.y, eta)
            shares = np.repeat(posterior[block], self.rows.sizes, axis=1)
            weights *= shares
            gradients.append((shares * residuals) @ z)
            curvatures.append(
                np.hstack([weights @ (z[:, [i]] * z[:, i:]) for i in range(len(z.T))])
            )
        return {"gradient": np.concatenate(gradients), "curvature": np.concatenate(curvatures)}

    def spread(self, theta: np.ndarray) -> tuple[np.ndarray, float]:
        """At one θ: each client's score, and Σ r²."""
        residuals, _ = self.family.residuals_and_weights(self.rows.y, self._eta(theta))
        return self._by_client(self.z.T * residuals).T, float(residuals @ residuals)

    def information(
        self, theta: np.ndarray, variance: np.ndarray, posterior: np.ndarray, basis: np.ndarray
    ) -> Arrays:
        """The sums of Louis's formula, which stands in strategies/em/errors.py.

        Each component's parameters are θ_k in its basis, log σ_k², and the log of its weight.
        """
        size, width = len(theta), basis.shape[2] + 2
        scores = np.ones((size, width, posterior.shape[1]))
        complete = np.zeros((size, width, width))
        for k, shares in enumerate(np.repeat(posterior, self.rows.sizes, axis=1)):
            r, weights = self.family.residuals_and_weights(self.rows.y, self._eta(theta[k]))
            sigma = np.sqrt(variance[k])
            z, r = (basis[k].T / sigma) @ self.z.T, r / sigma
            scores[k, :-2] = self._by_client(z * r)
            scores[k, -2] = self._by_client((r * r - 1) / 2)
            complete[k, :-2, :-2] = (z * (shares * weights)) @ z.T
            complete[k, -2, :-2] = complete[k, :-2, -2] = z @ (shares * r)
            complete[k, -2, -2] = shares @ (r * r) / 2
        return louis_sums(scores, complete, posterior)

    def curvatures(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """dᵀH_j d at one θ, for each direction d, as (directions, clients)."""
        _, weights = self.family.residuals_and_weights(self.rows.y, self._eta(theta))
        return self._by_client(np.square(directions @ self.z.T) * weights)

    def _eta(self, theta: np.ndarray) -> np.ndarray:
        return theta @ self.z.T + self.offset

    def _blocks(self, theta: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(1, BLOCK // len(self.z))
        for first in range(0, len(theta), step):
            block = slice(first, first + step)
            yield block, self._eta(theta[block])

    def _by_client(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.rows.offsets[:-1], axis=-1)


# -- Each client's group and own regression, as files that stay at its site.


def keep_own_results(
    site: NodeData, units: Schema, cohort: Cohort, posterior: np.ndarray, theta: np.ndarray
) -> None:
    """`posterior` has a column, and `theta` a row, for each group as the results number them."""
    assert site.keep is not None
    chances = {f"posterior_{k}": column for k, column in enumerate(posterior.T, 1)}
    memberships = pd.DataFrame({"component": posterior.argmax(axis=1) + 1} | chances)
    site.keep("memberships.csv", cohort.index, memberships)

    own, terms = units.coefficients(posterior @ theta), ["intercept", *site.schema.terms]
    coefficients = pd.DataFrame({"term": terms * len(own), "estimate": own.ravel()})
    site.keep("coefficients.csv", np.repeat(cohort.index, len(terms)), coefficients)


# -- The client.

DWARFED = 0.01  # a range, in an encoded column
PHASES = ["train", "moments", "magnified", "own_moments", "spread", "posterior", "members"]
PHASES += ["certainty", "information", "not_counts"]


@dataclass(kw_only=True)
class FedEmClient(Client):
    family: FamilyName = "auto"
    exchange: Literal["rounds", "once"] = "rounds"

    largest_first = False

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        once = self.exchange == "once"
        return Declaration(
            sends_moments=True, sends_own_moments=once, phases=dict.fromkeys(PHASES, "terms")
        )

    @property
    def sends_rows(self) -> bool:  # type: ignore[override]
        return self.exchange == "once"

    def train(self, request: Request, cohort: Cohort) -> Reply:
        if self._gaussian:
            return self.moments(request, cohort)
        posterior, log_likelihood = self._posterior(request, cohort)
        theta, shares = (in_use(each, request["weights"]) for each in (request["theta"], posterior))
        sums = {"members": shares.sum(axis=1), "log_likelihood": log_likelihood.sum(axis=1)}
        return Reply(sums | self._design(cohort).newton_sums(theta, shares))

    def moments(self, request: Request, cohort: Cohort) -> Reply:
        posterior = self._posterior(request, cohort)
        return Reply(self._clients(cohort).sums(request.arrays, *posterior))

    def magnified(self, request: Request, cohort: Cohort) -> Reply:
        posterior = self._posterior(request, cohort)[0]
        magnified = self._clients(cohort).magnified(request.arrays, posterior)
        return Reply({"magnified": magnified} | self._precision)

    def own_moments(self, request: Request, cohort: Cohort) -> Reply:
        """Each client's M_j, as a root, which keeps its digits."""
        if self.exchange != "once":  # a site has checked its rows for the configured exchange
            raise InputError("Only a run with strategy.exchange=once gets each client's moments.")
        root, norms = symmetric_roots(self._roots(cohort))
        return Reply(self._precision, rows={"root": root, "norms": norms})

    def spread(self, request: Request, cohort: Cohort) -> Reply:
        """How the clients' gradients at a shared fit vary, which shows where to start."""
        if not self._gaussian:
            gradients, squares = self._design(cohort).spread(request["theta"])
            gradients /= cohort.sizes[:, None]
            return Reply({"scatter": gradients.T @ gradients, "squares": squares})
        gradients = self._clients(cohort).gradients(request["theta"]) / cohort.sizes
        return Reply({"scatter": gradients @ gradients.T, "dwarfed": self._dwarfed(cohort)})

    def posterior(self, request: Request, cohort: Cohort) -> Reply:
        return Reply(rows={"posterior": self._posterior(request, cohort)[0][0, request["order"]].T})

    def members(self, request: Request, cohort: Cohort) -> Reply:
        """How many clients, and rows, have each group as their most likely one."""
        posterior, log_likelihood = self._posterior(request, cohort)
        groups, size = posterior[0, request["order"]].argmax(axis=0), len(request["order"])
        return Reply(
            {
                "log_likelihood": log_likelihood.sum(),
                "counts": np.bincount(groups, minlength=size),
                "rows": np.bincount(groups, cohort.sizes, size),
            }
        )

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        # Here, as a phase sees only a chunk of the clients.
        is_final = request.phase == "members" and request.options["final"]
        if is_final and self.site.keep is not None and len(cohort):
            posterior = super().answer(replace(request, phase="posterior"), cohort)["posterior"]
            theta = request["theta"][0, request["order"]]
            keep_own_results(self.site, self._response.units, cohort, posterior, theta)
        return super().answer(request, cohort)

    def certainty(self, request: Request, cohort: Cohort) -> Reply:
        """For each fit, Σ_j log max_k w_jk, which ICL adds to the log-likelihood."""
        posterior, log_likelihood = self._posterior(request, cohort)
        certainty = np.log(posterior.max(axis=1)).sum(axis=1)
        return Reply({"log_likelihood": log_likelihood.sum(axis=1), "certainty": certainty})

    def information(self, request: Request, cohort: Cohort) -> Reply:
        size = len(request["basis"])
        theta, posterior = request["theta"][0, :size], self._posterior(request, cohort)[0][0, :size]
        variance = request["variance"][0, :size] if self._gaussian else np.ones(size)
        fit = theta, variance, posterior, request["basis"]
        source = self._clients(cohort) if self._gaussian else self._design(cohort)
        if (sums := source.information(*fit)) is None:  # the moments have too few digits
            source = self._design(cohort)
            sums = source.information(*fit)
        # How evenly a group's clients share what is known in each of the request's directions.
        known = np.stack(list(map(source.curvatures, theta, request["directions"])))
        shares = known * posterior[:, None]
        return Reply(sums | {"shares": shares.sum(axis=2), "squares": np.vecdot(shares, known)})

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        """The posterior mean of the regression. Only a gaussian mixture predicts by it."""
        return self._posterior(request, cohort)[0][0].T @ request["theta"][0]

    def export(self, request: Request, cohort: Cohort) -> Reply:
        reply = super().export(request, cohort)
        if GROUPS in request.arrays:
            reply.rows[POSTERIOR] = self._group_weights(request, cohort)
        return reply

    def score(self, request: Request, cohort: Cohort) -> Reply:
        if GROUPS not in request.arrays:
            return super().score(request, cohort)
        part, how = self.site.parts[request.options["part"]], request.options.get(GROUPED)
        groups = assign_groups(part, cohort.index, cohort.ids, how) if how else None
        rows, response = part.of(cohort.index), self._response
        weights = self._group_weights(request, cohort)[rows.owners]
        outputs = mixed_outputs(
            response.family, request[GROUPS], weights, rows.x, response.offset(rows)
        )
        # They are scored as the one input of a model that passes it on.
        model, identity = LinearModel(replace(self.site.schema, shape=[1]), "cpu"), np.r_[1.0, 0.0]
        return score_clients(model, identity, replace(rows, x=outputs), request, groups)

    def numbers_per_client(self, request: Request) -> int:
        components = request["weights"].size if "weights" in request.arrays else 1
        magnified = request["basis"].size if "basis" in request.arrays else 0
        width = self.site.schema.inputs + 2
        numbers = 16 * components + 8 * width**2 + magnified
        if self._gaussian and request.phase != "information":
            return numbers
        return numbers + 4 * (width + 8) * int(self.site.train.sizes.mean())

    def _dwarfed(self, cohort: Cohort) -> np.ndarray:
        """For each column: the clients in which it varies, but hardly at all beside its spread."""
        train, width = self.site.train, self.site.schema.inputs
        if not width:
            return np.zeros(0, np.int64)
        # Two rows rule most clients out.
        gaps = take(train.x, cohort.starts) - take(train.x, cohort.starts + cohort.sizes - 1)
        rows = train.of(cohort.index[(np.abs(gaps) < DWARFED).reshape(-1, width).any(axis=1)])
        x, firsts = rows.x.reshape(-1, width), rows.offsets[:-1]
        ranges = np.maximum.reduceat(x, firsts) - np.minimum.reduceat(x, firsts)
        return np.count_nonzero((ranges > 0) & (ranges < DWARFED), axis=0)

    def _posterior(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """w, as (starts, components, clients), and log-likelihoods, as (starts, clients)."""
        if self._gaussian:
            return self._clients(cohort).posterior(request.arrays)
        theta = in_use(request["theta"], request["weights"])
        return posteriors(self._design(cohort).log_densities(theta), request["weights"])

    def _group_weights(self, request: Request, cohort: Cohort) -> np.ndarray:
        """Each client's posterior, which is the prior for one that has no training rows."""
        weights, trained = np.tile(request[PRIOR], (len(cohort), 1)), np.flatnonzero(cohort.sizes)
        if len(trained):
            weights[trained] = self._posterior(request, cohort[trained])[0][0, : len(weights.T)].T
        return weights

    def _clients(self, cohort: Cohort) -> GaussianClients:
        first, last = cohort.index[0], cohort.index[-1]
        neighbours = last - first + 1 == len(cohort)  # whose moments need no copy
        moments = self._all_moments[slice(first, last + 1) if neighbours else cohort.index]
        return GaussianClients(cohort.sizes, moments, lambda: self._roots(cohort))

    @property
    def _precision(self) -> dict[str, int]:
        x, y = self.site.train.x, self.site.train.y
        return {"single_x": int(x.dtype != np.float64), "single_y": int(y.dtype != np.float64)}

    def _design(self, cohort: Cohort) -> Design:
        return Design.of(self._response, self.site.train.of(cohort.index))

    @cached_property
    def _response(self) -> Response:
        return Response(self.site.schema, self.family)

    @property
    def _gaussian(self) -> bool:
        return self._response.family.name == "gaussian"

    def _roots(self, cohort: Cohort) -> np.ndarray:
        return np.triu(unpack(self._all_roots[cohort.index]))

    @cached_property
    def _all_moments(self) -> np.ndarray:
        return client_moments(self._less_offset())

    @cached_property
    def _all_roots(self) -> np.ndarray:
        return client_roots(self._less_offset())

    def _less_offset(self) -> Rows:
        rows, response = self.site.train, self._response
        return replace(rows, y=response.target(rows.y) - response.offset(rows))
