"""Exponential families with their canonical links, under which dμ/dη is the variance V(μ).

family    μ(η)           V(μ)       log p(y | η)
gaussian  η              1          −(y − η)² / 2 − log(2π) / 2
binomial  1 / (1 + e^−η)  μ(1 − μ)   yη − log(1 + e^η)
poisson   e^η            μ          yη − e^η − log y!
"""

from abc import ABC, abstractmethod

import numpy as np
import scipy  # it loads `special` on first use, which most runs never come to

# So that a step that overshoots has a huge deviance, but one that a secure sum can still hold.
LARGEST_LOG_MEAN = 55.0
CAPPED_LOSS = np.exp(LARGEST_LOG_MEAN) / 2  # a loss above this may be flat only because of that


class Family(ABC):
    """`ratio` names what an exponentiated coefficient is, where it is anything."""

    name: str
    ratio: str | None = None

    @abstractmethod
    def mean(self, eta: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def variance(self, mean: np.ndarray) -> np.ndarray:
        """For a dispersion of 1."""

    @abstractmethod
    def log_density(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Of each row, with its constants."""

    @abstractmethod
    def deviance(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """Of each row: twice the log-density that it lacks of a perfect fit."""

    def residuals_and_weights(
        self, y: np.ndarray, eta: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """y − μ and V(μ), which are the log-density's slope and curvature in η."""
        mean = self.mean(eta)
        return y - mean, self.variance(mean)


class Gaussian(Family):
    name = "gaussian"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return np.ones_like(mean)

    def log_density(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return -(np.square(y - eta) + np.log(2 * np.pi)) / 2

    def deviance(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return np.square(y - eta)


class Binomial(Family):
    """For targets of 0 and 1."""

    name, ratio = "binomial", "odds_ratio"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return scipy.special.expit(eta)

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean * (1 - mean)

    def log_density(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return scipy.special.log_expit((2 * y - 1) * eta)

    def deviance(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return -2 * self.log_density(y, eta)

    def residuals_and_weights(
        self, y: np.ndarray, eta: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Through the chance of the other class, which stays accurate as it nears zero.
        sign = 2 * y - 1
        other = scipy.special.expit(-sign * eta)
        return sign * other, other * scipy.special.expit(sign * eta)


class Poisson(Family):
    name, ratio = "poisson", "rate_ratio"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(eta, LARGEST_LOG_MEAN))

    def variance(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def log_density(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return y * np.minimum(eta, LARGEST_LOG_MEAN) - self.mean(eta) - scipy.special.gammaln(y + 1)

    def deviance(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        # In log(μ / y), since y log y and yη would cancel for large counts.
        excess = np.minimum(eta, LARGEST_LOG_MEAN) - np.log(np.where(y > 0, y, 1))
        return 2 * np.where(y > 0, y * (np.expm1(excess) - excess), self.mean(eta))


FAMILIES: dict[str, Family] = {
    family.name: family for family in (Gaussian(), Binomial(), Poisson())
}
