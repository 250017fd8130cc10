"""A GLM's covariance H⁻¹ M H⁻¹, with u_i a row's score and m the number of clients.

    model  M = φH        robust  M = Σ_i u_i u_iᵀ        cluster  M = m/(m − 1) Σ_j u_j u_jᵀ

where u_j sums a client's scores. All is held in coordinates where H is diagonal: γ, for which the
slopes are factor · γ, and for each intercept the level α_j at the weighted mean of its rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fedsim.protocol.messages import Reply

from .glm_newton import NewtonSystem

FALSE_ALARMS = 0.01  # about the most that clients who are alike get the warning
MISLEADING = 1.25  # an error that is too small by this factor makes a 95% interval one of 88%


@dataclass(frozen=True)
class Covariance:
    """Levels are uncorrelated with each other, as no row and no client has two."""

    slopes: np.ndarray  # of γ
    cross: np.ndarray  # of each level with γ
    levels: np.ndarray  # the variance of each

    @classmethod
    def of(
        cls, errors: str, system: NewtonSystem, spread: Reply, dispersion: float
    ) -> "Covariance":
        weights, rank = system.own_curvature, system.rank
        if errors == "model":
            return cls(
                dispersion * np.eye(rank), np.zeros((len(weights), rank)), dispersion / weights
            )
        if errors == "robust":
            cross = spread["cross"] / weights[:, None]
            return cls(spread["by_row"], cross, spread["own"] / weights / weights)
        meat = _by_client(system, spread)
        if spread.rows:  # a client's residuals sum to zero about its own intercept
            return cls(meat[:-1, :-1], np.zeros((len(weights), rank)), weights * np.nan)
        return cls(meat[:-1, :-1], meat[-1:, :-1] / weights, meat[-1, -1] / weights / weights)

    def variances(self, own: float, levers: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Of the intercepts own · α + levers · γ, and then of the slopes factor · γ."""
        intercepts = own**2 * self.levels + np.vecdot(
            levers, 2 * own * self.cross + levers @ self.slopes
        )
        return np.r_[intercepts, np.vecdot(factor @ self.slopes, factor)]

    def matrix(self, own: float, levers: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Of the same terms as `variances`. With no levers, it is that of the slopes alone."""
        count, both = len(levers), np.vstack([levers, factor])
        matrix, mixed = both @ self.slopes @ both.T, own * self.cross[:count] @ both.T
        matrix[:count] += mixed
        matrix[:, :count] += mixed.T
        matrix[:count, :count] += np.diag(own**2 * self.levels[:count])
        return (matrix + matrix.T) / 2


def understated(system: NewtonSystem, spread: Reply) -> tuple[np.ndarray, np.ndarray]:
    """For each slope and then the level: the cluster error over the robust one, and ν + 1.

    The ratio is given as 1 unless it is large and beyond chance. If rows are independent, its
    square is about χ²_ν/ν, where ν + 1 = (Σ v_j)²/Σ v_j² counts clients by their shares v_j of
    the variance.
    """
    meat, factor = _by_client(system, spread), system.factor
    by_client = np.r_[np.vecdot(factor @ meat[:-1, :-1], factor), meat[-1, -1]]
    by_row = np.r_[np.vecdot(factor @ spread["by_row"], factor), spread["own"].sum()]
    with np.errstate(all="ignore"):  # a perfect fit has no spread at all
        ratios = by_client / by_row
        degrees = np.maximum(by_row**2 / spread["squared_shares"] - 1, 1)
        beyond_chance = special.chdtrc(degrees, degrees * ratios) < FALSE_ALARMS / len(ratios)
        return np.sqrt(np.where(beyond_chance & (ratios > MISLEADING**2), ratios, 1)), degrees + 1


def _by_client(system: NewtonSystem, spread: Reply) -> np.ndarray:
    clients = system.federation.population
    return spread["by_client"] * clients / max(1, clients - 1)
