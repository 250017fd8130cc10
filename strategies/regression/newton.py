"""One Newton step: its linear system, with the intercepts eliminated, and its halving."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats import roots

TOLERANCE = 1e-12  # on the relative gain in the likelihood
NOT_CONVERGED = "Newton's method had not converged. Raise rounds."


def half_step_back(state: Arrays, point: str) -> Arrays:
    """After a `step` that overshot. `point` names the array that it was added to."""
    half = state["step"] / 2
    return state | {point: state[point] - half, "step": half}


class NewtonSystem:
    """`aliased` gives the columns to do without, and is called only if there may be any.

    That is a matter of the columns alone. Under separation the weights hide directions too.
    """

    def __init__(
        self,
        federation: Federation,
        request: Request,
        reply: Reply,
        aliased: Callable[[], roots.Aliased],
    ) -> None:
        self.federation, self.request, self.reply = federation, request, reply
        self.own_curvature = np.maximum(reply["own_curvature"], 1e-300)
        if not federation.schema.has_intercept:  # infinitely stiff, it stays 0
            self.own_curvature = np.full(1, np.inf)
        # For each intercept, the weighted mean of its rows.
        self.means = reply["cross"] / self.own_curvature[:, None]
        curvature = reply["curvature"] - reply["cross"].T @ self.means
        self.whitening = roots.Whitening(curvature, np.diag(reply["curvature"]))

        clear = self.whitening.values > roots.FAINT
        self.aliased = roots.Aliased.of(np.zeros((len(clear), 0))) if clear.all() else aliased()
        self.rank = int(np.count_nonzero(~self.aliased.columns))
        # The slopes' covariance is factor · factorᵀ, which as one matrix would lose digits.
        if clear.sum() >= self.rank:
            self.factor = self.whitening.basis[:, len(clear) - self.rank :]
            self.known = np.ones(self.rank, bool)
        else:
            directions = self.directions()
            self.factor = (directions.right / np.maximum(directions.lengths, 1))[:, : self.rank]
            self.known = directions.real[: self.rank]
        self.factor = self.aliased.removed(self.factor)

    def directions(self) -> roots.Directions:
        """Of the curvature in full precision, which takes a second question."""
        reply = self.ask_in_basis("magnified", self.whitening.basis)
        errors = roots.rounding(
            self.federation.schema,
            np.diag(self.reply["curvature"]),
            self.reply["own_curvature"].sum(),
            single=bool(reply["single"]),
        )
        return roots.Directions.of(self.whitening.root(reply["magnified"]), errors)

    def ask_in_basis(self, phase: str, basis: np.ndarray) -> Reply:
        """A question at the same point, about the columns less their `means`, times the basis."""
        request, means = self.request, {"means": self.means}
        arrays, rows = request.arrays | {"basis": basis}, request.rows
        arrays, rows = (arrays, rows | means) if rows else (arrays | means, rows)
        return self.federation.ask(replace(request, phase=phase, arrays=arrays, rows=rows))

    def without_aliased(self, point: np.ndarray) -> np.ndarray:
        """The slopes and intercepts that give the same fit with no aliased column."""
        slopes, intercepts = np.split(point, [len(self.factor)])
        kept = self.aliased.removed(slopes)
        return np.r_[kept, intercepts + self.means @ (slopes - kept)]

    def step(self) -> np.ndarray:
        """For the slopes, and then for the intercepts."""
        own_gradient, factor = self.reply["own_gradient"], self.factor[:, self.known]
        slopes = factor @ ((self.reply["gradient"] - own_gradient @ self.means) @ factor)
        return np.concatenate([slopes, own_gradient / self.own_curvature - self.means @ slopes])
