"""The E-step of federated EM for mixtures of regressions (Tao, Chandak, Kulkarni 2024).

All that client j needs of its rows is M_j = ZᵀZ, with Z = [X, 1, y]. With v_k = (θ_k, −1):

    rss_jk = v_kᵀ M_j v_k
    w_jk   ∝ π_k σ_k^(−n_j) exp(−rss_jk / 2σ_k²)

It sends Σ_j w_jk M_j, Σ_j w_jk and the log-likelihood. Every array has a leading axis of starts.
Where M_j has too few digits, its root R_j stands in: rss_jk = ‖R_j v_k‖².

For binary and count targets, w_jk ∝ π_k Π_i p(y_i | η_ik), and the sums come from the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsim.data.rows import Rows
from fedsim.method.client import Client
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import cancels, client_moments, quadratic_form, unpack
from fedsim.stats.response import FamilyName, Response
from fedsim.stats.roots import client_roots

from .fedem_own_results import keep_own_results
from .fedem_rows import Design


@dataclass(kw_only=True)
class FedEmClient(Client):
    family: FamilyName = "auto"

    largest_first = False

    def train(self, request: Request, cohort: Cohort) -> Reply:
        if self._gaussian:
            return self.moments(request, cohort)
        posterior, log_likelihood = self._posterior(request, cohort)
        used = request["weights"] > 0
        sums = {"members": posterior.sum(axis=2), "log_likelihood": log_likelihood.sum(axis=1)}
        newton = self._design(cohort).newton_sums(request["theta"][used], posterior[used])
        for name, values in newton.items():
            sums[name] = np.zeros((*used.shape, values.shape[1]))
            sums[name][used] = values
        return Reply(sums)

    def moments(self, request: Request, cohort: Cohort) -> Reply:
        moments = self._moments(cohort)
        posterior, log_likelihood = self._posterior(request, cohort)
        sums = posterior.reshape(-1, len(cohort)) @ moments
        return Reply(
            sums={
                "moments": sums.reshape(*posterior.shape[:2], -1),
                "members": posterior.sum(axis=2),
                "log_likelihood": log_likelihood.sum(axis=1),
            }
        )

    def magnified(self, request: Request, cohort: Cohort) -> Reply:
        """Σ_j w_jk M_j again for some components, each in a basis of its own."""
        posterior = self._posterior(request, cohort)[0][request["fit"], request["component"]]
        roots, train = self._roots(cohort), self.site.train
        width = roots.shape[-1]
        z = roots.reshape(-1, width) @ request["basis"]
        z *= np.repeat(np.sqrt(posterior), width, axis=1)[..., None]
        single = {"single_x": train.x.dtype != np.float64, "single_y": train.y.dtype != np.float64}
        return Reply({"magnified": z.mT @ z} | {name: int(so) for name, so in single.items()})

    def spread(self, request: Request, cohort: Cohort) -> Reply:
        """How the clients' gradients at a shared fit vary, which shows where to start."""
        if not self._gaussian:
            gradients, squares = self._design(cohort).spread(request["theta"])
            gradients /= cohort.sizes[:, None]
            return Reply({"scatter": gradients.T @ gradients, "squares": squares})
        moments = unpack(self._moments(cohort))
        gradients = moments[:, :-1] @ np.append(-request["theta"], 1) / cohort.sizes[:, None]
        # For each column: the clients in which it varies, but hardly at all beside its spread.
        rows = self.site.train.of(cohort.index)
        x, firsts = rows.x.reshape(len(rows.y), -1), rows.offsets[:-1]
        ranges = np.maximum.reduceat(x, firsts) - np.minimum.reduceat(x, firsts)
        dwarfed = np.count_nonzero((ranges > 0) & (ranges < 0.01), axis=0)
        return Reply(sums={"scatter": gradients.T @ gradients, "dwarfed": dwarfed})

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
        if request.phase == "members" and request.options["final"] and len(cohort):
            self._keep_own_results(request, cohort)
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
        return Reply(self._design(cohort).information(theta, variance, posterior, request["basis"]))

    def not_counts(self, request: Request, cohort: Cohort) -> Reply:
        return Reply({"rows": self._response.not_counts(self.site.train.of(cohort.index).y)})

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        """The posterior mean of the regression. If gaussian, it has the least squared error."""
        return self._posterior(request, cohort)[0][0].T @ request["theta"][0]

    def numbers_per_client(self, request: Request) -> int:
        components = request["weights"].size if "weights" in request.arrays else 1
        magnified = request["basis"].size if "basis" in request.arrays else 0
        width = self.site.schema.inputs + 2
        numbers = 16 * components + 8 * width**2 + magnified
        if self._gaussian and request.phase != "information":
            return numbers
        return numbers + 4 * (width + 8) * int(self.site.train.sizes.mean())

    def _keep_own_results(self, request: Request, cohort: Cohort) -> None:
        if self.site.keep is None:
            return
        posterior = super().answer(replace(request, phase="posterior"), cohort)["posterior"]
        theta = request["theta"][0, request["order"]]
        keep_own_results(self.site, self._response.units, cohort, posterior, theta)

    def _posterior(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """w, as (starts, components, clients), and log-likelihoods, as (starts, clients)."""
        weights = request["weights"]
        if self._gaussian:
            scores = self._gaussian_densities(request, cohort)
        else:
            scores, used = np.zeros((*weights.shape, len(cohort))), weights > 0
            scores[used] = self._design(cohort).log_densities(request["theta"][used])
        with np.errstate(divide="ignore"):  # an unused component has weight 0
            scores += np.log(weights)[..., None]
        top = scores.max(axis=1, keepdims=True)
        scores -= top
        # Below this, exp is slow and its products are denormal, for no gain in accuracy.
        np.exp(np.maximum(scores, -200, out=scores), out=scores)
        total = scores.sum(axis=1, keepdims=True)
        scores /= total
        return scores, (top + np.log(total))[:, 0]

    def _gaussian_densities(self, request: Request, cohort: Cohort) -> np.ndarray:
        variance = request["variance"][..., None]
        v = np.concatenate([request["theta"], -np.ones_like(variance)], axis=2)
        # The log-density is linear in M_j, as n_j is the entry where 1 meets 1.
        form = quadratic_form(v) / (-2 * variance)
        form[..., -3:-2] -= np.log(2 * np.pi * variance) / 2
        scores = form.reshape(-1, form.shape[2]) @ self._moments(cohort).T
        scores = scores.reshape(*form.shape[:2], -1)
        delicate = cancels(request["theta"], request["variance"])
        if delicate.any():
            rss = self._rss(v[delicate], cohort)
            constant = cohort.sizes * np.log(2 * np.pi * variance[delicate])
            scores[delicate] = -(rss / variance[delicate] + constant) / 2
        return scores

    def _rss(self, v: np.ndarray, cohort: Cohort) -> np.ndarray:
        """‖R_j v_k‖², as (components, clients)."""
        rss = np.zeros((len(v), len(cohort)))
        for row in self._roots(cohort).swapaxes(0, 1):
            rss += np.square(v @ row.T)
        return rss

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

    def _moments(self, cohort: Cohort) -> np.ndarray:
        first, last = cohort.index[0], cohort.index[-1]
        neighbours = last - first + 1 == len(cohort)
        return self._all_moments[slice(first, last + 1) if neighbours else cohort.index]

    @cached_property
    def _all_moments(self) -> np.ndarray:
        return client_moments(self._less_offset())

    @cached_property
    def _all_roots(self) -> np.ndarray:
        return client_roots(self._less_offset())

    def _less_offset(self) -> Rows:
        rows, response = self.site.train, self._response
        return replace(rows, y=response.target(rows.y) - response.offset(rows))
