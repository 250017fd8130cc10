"""The client half of federated Newton steps for linear and logistic regression.

With η = Xβ + a_j, the mean μ(η), the weights W = μ′(η) and the residuals r = y − μ, it sends
the curvature XᵀWX and gradient Xᵀr of the slopes, and for the intercept 1ᵀWX, 1ᵀW1 and 1ᵀr.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.method.client import Client
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request


@dataclass(kw_only=True)
class GlmClient(Client):
    site_intercepts: bool

    def train(self, request: Request, cohort: Cohort) -> Reply:
        x, y, eta = self._predict(request, cohort)
        residuals, weights, deviance = self._fit(y, eta)
        weighted = x * weights[:, None]
        sums = {"curvature": x.T @ weighted, "gradient": x.T @ residuals, "deviance": deviance}
        firsts = np.cumsum(cohort.sizes) - cohort.sizes if self.site_intercepts else np.array([0])
        terms = {"cross": weighted, "own_curvature": weights, "own_gradient": residuals}
        own = {name: np.add.reduceat(values, firsts) for name, values in terms.items()}
        return Reply(sums, own) if self.site_intercepts else Reply(sums | own)

    def magnified(self, request: Request, cohort: Cohort) -> Reply:
        """The curvature again, about the intercepts' means and in a basis that keeps its digits."""
        x, y, eta = self._predict(request, cohort)
        means = np.broadcast_to(request["means"], (len(cohort), x.shape[1]))
        z = (x - np.repeat(means, cohort.sizes, axis=0)) @ request["basis"]
        z *= np.sqrt(self._fit(y, eta)[1])[:, None]
        return Reply({"magnified": z.T @ z, "single": int(self.site.train.x.dtype != np.float64)})

    def separated(self, request: Request, cohort: Cohort) -> Reply:
        """Rows that are all but certain, and whose log-odds the next step would still raise.

        At a finite optimum the step is nil beside the log-odds, however extreme a row is.
        """
        x, y, eta = self._predict(request, cohort)
        own = np.broadcast_to(request["intercepts_step"], len(cohort))
        rise = x @ request["slopes_step"] + np.repeat(own, cohort.sizes)
        sign = 2 * y - 1
        rising = sign * rise > 0.5 + 1e-4 * np.abs(eta)
        return Reply({"separated": np.count_nonzero(rising & (sign * eta > 9))})

    def numbers_per_client(self, request: Request) -> int:
        return (self.site.schema.inputs + 8) * max(1, int(self.site.train.sizes.mean()))

    def _predict(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, ...]:
        """X, y and η."""
        rows = self.site.train.of(cohort.index)
        x = rows.x.reshape(len(rows.y), -1).astype(np.float64, copy=False)
        intercepts = np.broadcast_to(request["intercepts"], len(cohort))
        return x, rows.y, x @ request["slopes"] + np.repeat(intercepts, cohort.sizes)

    def _fit(self, y: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """r, W and the deviance."""
        if self.site.schema.classes is None:
            residuals = y - eta
            return residuals, np.ones(len(y)), float(residuals @ residuals)
        # Through the chance of the other class, which stays accurate as it nears zero.
        sign = 2 * y - 1
        losses = np.logaddexp(0, -sign * eta)
        other = np.exp(-np.logaddexp(0, sign * eta))
        return sign * other, other * np.exp(-losses), 2 * losses.sum()
