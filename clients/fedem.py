"""The E-step of federated EM for mixtures of regressions (Tao, Chandak, Kulkarni 2024).

All that client j needs of its rows is M_j = ZᵀZ, with Z = [X, 1, y]. With v_k = (θ_k, −1):

    rss_jk = v_kᵀ M_j v_k
    w_jk   ∝ π_k σ_k^(−n_j) exp(−rss_jk / 2σ_k²)

It sends Σ_j w_jk M_j, Σ_j w_jk and the log-likelihood. Every array has a leading axis of starts.
Where M_j has too few digits, its root R_j stands in: rss_jk = ‖R_j v_k‖².
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.method.client import Client
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import cancels, client_moments, quadratic_form, unpack
from fedsim.stats.roots import client_roots


@dataclass(kw_only=True)
class FedEmClient(Client):
    largest_first = False
    sends_rows = True

    def train(self, request: Request, cohort: Cohort) -> Reply:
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
        moments = unpack(self._moments(cohort))
        gradients = moments[:, :-1] @ np.append(-request["theta"], 1) / cohort.sizes[:, None]
        # For each column: the clients in which it varies, but hardly at all beside its spread.
        rows = self.site.train.of(cohort.index)
        x, firsts = rows.x.reshape(len(rows.y), -1), rows.offsets[:-1]
        ranges = np.maximum.reduceat(x, firsts) - np.minimum.reduceat(x, firsts)
        dwarfed = np.count_nonzero((ranges > 0) & (ranges < 0.01), axis=0)
        return Reply(sums={"scatter": gradients.T @ gradients, "dwarfed": dwarfed})

    def posterior(self, request: Request, cohort: Cohort) -> Reply:
        posterior, log_likelihood = self._posterior(request, cohort)
        return Reply({"log_likelihood": log_likelihood.sum()}, {"posterior": posterior[0].T})

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        """The posterior mean of the regression, which predicts with the least squared error."""
        return self._posterior(request, cohort)[0][0].T @ request["theta"][0]

    def numbers_per_client(self, request: Request) -> int:
        components = request["weights"].size if "weights" in request.arrays else 1
        magnified = request["basis"].size if "basis" in request.arrays else 0
        return 16 * components + 8 * (self.site.schema.inputs + 2) ** 2 + magnified

    def _posterior(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """w, as (starts, components, clients), and log-likelihoods, as (starts, clients)."""
        variance, weights = request["variance"][..., None], request["weights"][..., None]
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
        with np.errstate(divide="ignore"):  # an unused component has weight 0
            scores += np.log(weights)
        top = scores.max(axis=1, keepdims=True)
        scores -= top
        # Below this, exp is slow and its products are denormal, for no gain in accuracy.
        np.exp(np.maximum(scores, -200, out=scores), out=scores)
        total = scores.sum(axis=1, keepdims=True)
        scores /= total
        return scores, (top + np.log(total))[:, 0]

    def _rss(self, v: np.ndarray, cohort: Cohort) -> np.ndarray:
        """‖R_j v_k‖², as (components, clients)."""
        rss = np.zeros((len(v), len(cohort)))
        for row in self._roots(cohort).swapaxes(0, 1):
            rss += np.square(v @ row.T)
        return rss

    def _roots(self, cohort: Cohort) -> np.ndarray:
        return np.triu(unpack(self._all_roots[cohort.index]))

    def _moments(self, cohort: Cohort) -> np.ndarray:
        first, last = cohort.index[0], cohort.index[-1]
        neighbours = last - first + 1 == len(cohort)
        return self._all_moments[slice(first, last + 1) if neighbours else cohort.index]

    @cached_property
    def _all_moments(self) -> np.ndarray:
        return client_moments(self.site.train)

    @cached_property
    def _all_roots(self) -> np.ndarray:
        return client_roots(self.site.train)
