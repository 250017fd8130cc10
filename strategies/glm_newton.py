"""The linear system of one Newton step, with the intercepts eliminated."""

import numpy as np

from fedsim.messages import Reply
from fedsim.models.moments import inverse


class NewtonSystem:
    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.own_curvature = np.maximum(reply["own_curvature"], 1e-300)
        # For each intercept, the weighted mean of its rows.
        self.means = reply["cross"] / self.own_curvature[:, None]
        curvature = reply["curvature"] - reply["cross"].T @ self.means
        # Of a column that the intercepts explain in full, only rounding error is left.
        varies = np.diag(curvature) > 1e-10 * np.diag(reply["curvature"])
        self.curvature = curvature * np.outer(varies, varies)
        self.covariance = inverse(self.curvature)

    def step(self) -> np.ndarray:
        """For the slopes, and then for the intercepts."""
        own_pull = self.reply["own_pull"]
        slopes = self.covariance @ (self.reply["pull"] - own_pull @ self.means)
        return np.concatenate([slopes, own_pull / self.own_curvature - self.means @ slopes])
