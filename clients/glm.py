"""The client half of federated Newton steps for linear and logistic regression.

With η = Xβ + a_j, the mean μ(η), the weights W = μ′(η) and the residuals r = y − μ, it sends
the curvature XᵀWX and the pull Xᵀr on the slopes, and for the intercept 1ᵀWX, 1ᵀW1 and 1ᵀr.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.client import Client, Cohort
from fedsim.messages import Reply, Request


@dataclass(kw_only=True)
class GlmClient(Client):
    site_intercepts: bool

    def train(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.site.train.of(cohort.index)
        x, y = rows.x.reshape(len(rows.y), -1).astype(np.float64, copy=False), rows.y
        intercepts = np.broadcast_to(request["intercepts"], len(cohort))
        eta = x @ request["slopes"] + np.repeat(intercepts, cohort.sizes)
        if self.site.schema.classes is None:
            residuals, weights = y - eta, np.ones(len(y))
            deviance = residuals @ residuals
        else:
            # Through the chance of the other class, which stays accurate as it nears zero.
            sign = 2 * y - 1
            other = np.exp(-np.logaddexp(0, sign * eta))
            residuals, weights = sign * other, other * np.exp(-np.logaddexp(0, -sign * eta))
            deviance = 2 * np.logaddexp(0, -sign * eta).sum()

        weighted = x * weights[:, None]
        sums = {"curvature": x.T @ weighted, "pull": x.T @ residuals, "deviance": deviance}
        sums["certain"] = np.count_nonzero(weights < 1e-9)
        firsts = rows.offsets[:-1] if self.site_intercepts else np.array([0])
        terms = {"cross": weighted, "own_curvature": weights, "own_pull": residuals}
        own = {name: np.add.reduceat(values, firsts) for name, values in terms.items()}
        return Reply(sums, own) if self.site_intercepts else Reply(sums | own)

    def numbers_per_client(self, request: Request) -> int:
        return (self.site.schema.inputs + 8) * max(1, int(self.site.train.sizes.mean()))
