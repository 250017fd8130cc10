"""Exponential families, and a target as a family or a user's likelihood models and predicts it.

Under their canonical links, dμ/dη is the variance V(μ).

family    μ(η)           V(μ)       log p(y | η)
gaussian  η              1          −(y − η)² / 2 − log(2π) / 2
binomial  1 / (1 + e^−η)  μ(1 − μ)   yη − log(1 + e^η)
poisson   e^η            μ          yη − e^η − log y!
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import scipy  # it loads `special` on first use, which most runs never come to

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.rows import Rows
from fedsim.data.schema import Regression, Schema, Task
from fedsim.protocol.messages import from_json_array, to_json_array
from fedsim.stats.likelihood import Derivatives, Likelihood, Sample

# So that a step that overshoots has a huge deviance, but one that a secure sum can still hold.
LARGEST_LOG_MEAN = 55.0
CAPPED_LOSS = np.exp(LARGEST_LOG_MEAN) / 2  # a loss above this may be flat only because of that


class Family(Likelihood):
    name: str
    by_row = True

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        """The value is relative to a perfect fit, which keeps its digits."""
        eta = rows.linear(theta)
        return self.deviance(rows.y, eta) / -2, *self.residuals_and_weights(rows.y, eta)

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return self.mean(rows.linear(theta))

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


class Proportion(Binomial):
    """For the share of cases among a row's trials, which are its weight."""

    def log_density(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """It lacks the binomial coefficient."""
        return y * scipy.special.log_expit(eta) + (1 - y) * scipy.special.log_expit(-eta)

    def deviance(self, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return -2 * (self.log_density(y, eta) + scipy.special.entr(y) + scipy.special.entr(1 - y))

    def residuals_and_weights(
        self, y: np.ndarray, eta: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        chance, other = self.mean(eta), self.mean(-eta)
        return y * other - (1 - y) * chance, chance * other


def log_choices(shares: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """The logarithm of each row's binomial coefficient."""
    cases = np.rint(shares * trials)
    return -np.log1p(trials) - scipy.special.betaln(cases + 1, trials - cases + 1)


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


class QuasiPoisson(Poisson):
    """Its variance is φμ, where Pearson's statistic gives φ. It has no likelihood."""

    name = "quasipoisson"


FAMILIES: dict[str, Family] = {
    family.name: family for family in (Gaussian(), Binomial(), Poisson(), QuasiPoisson())
}
PROPORTION = Proportion()


# -- The target, and a linear model's outputs as predictions of it.
#
# A method that fits counts makes its model's output the log of the mean count, less any offset.
# Its `fitted` adds `Response.mark`, so that scores and `fedsim predict` take the mean count.

FamilyName = Literal["auto", "gaussian", "binomial", "poisson"]
FAMILY = "family"  # in a fitted model, and in its file's notes
OWN = "own"  # in place of a family's name, where the model is a user's likelihood
ORDINAL = "ordinal"  # likewise; the linear model's k-th output is then the log-odds of y > k
FURTHER = "further"  # in a fitted model: such a likelihood's further parameters


@dataclass(frozen=True)
class Response:
    schema: Schema
    name: str = "auto"  # of the family
    # Where a likelihood makes the predictions: it, and its fitted θ.
    likelihood: Likelihood | None = None
    theta: Any = None

    @classmethod
    def predicted_by(
        cls, likelihood: Likelihood, schema: Schema, parameters: np.ndarray, further: Any
    ) -> "Response":
        """`parameters` are the linear model's."""
        columns = schema.inputs + likelihood.ones(schema)
        return cls(schema, OWN, likelihood, np.r_[parameters[:columns], further])

    @classmethod
    def marked(cls, schema: Schema, fitted: Arrays) -> "Response":
        return cls(schema, from_json_array(fitted[FAMILY]) if FAMILY in fitted else "auto")

    @property
    def mark(self) -> Arrays:
        return {} if self.is_usual else {FAMILY: to_json_array(self.name)}

    @property
    def family(self) -> Family:
        if "trials" in self.schema.extra_names:
            return PROPORTION
        return self._usual if self.name == "auto" else FAMILIES[self.name]

    @property
    def _usual(self) -> Family:
        return FAMILIES["gaussian" if self.schema.classes is None else "binomial"]

    @property
    def is_usual(self) -> bool:
        """Whether the family is the one that the schema's task implies."""
        return self.name not in (OWN, ORDINAL) and self.family is self._usual

    @cached_property
    def units(self) -> Schema:
        """The schema whose `coefficients` and `to_user_units` suit the linear predictor."""
        if self.is_usual:
            return self.schema
        return replace(self.schema, target_center=0.0, target_scale=1.0)

    @cached_property
    def task(self) -> Task:
        """What scores and shows the results of `outputs` against those of `target`."""
        schema = self.schema
        if self._keeps_target:
            return schema.task
        mean = schema.target_mean
        if schema.classes is not None:
            mean = self._values @ np.array(schema.class_shares)
        return Regression(target=schema.target, shape=(), mean=mean, center=0.0, scale=1.0)

    def target(self, y: np.ndarray) -> np.ndarray:
        """From the encoded target. Counts are whole again, and other numbers stay scaled."""
        if self._keeps_target:
            return y
        if self.name in (OWN, "quasipoisson") or self.family is PROPORTION:  # 0 must be 0
            values = self._decoded(y)
            return np.where(self._is_near(y, values, np.rint(values)), np.rint(values), values)
        return np.rint(self._decoded(y)) if self.name == "poisson" else self._decoded(y)

    def not_counts(self, y: np.ndarray) -> int:
        """How many encoded targets are negative, or not whole."""
        if self.name == "quasipoisson":  # it takes any amount
            return int(np.count_nonzero(self.target(y) < 0))
        values = self._decoded(y)
        return int(np.count_nonzero(~self._is_near(y, values, np.rint(values).clip(0))))

    def offset(self, rows: Rows) -> np.ndarray | float:
        """What the formula adds to each row's linear predictor."""
        return rows.extra.get("offset", 0.0) / self.units.target_scale

    def outputs(self, linear: np.ndarray, offset: np.ndarray | float, x: Any = None) -> np.ndarray:
        """From the model's outputs, and the rows' `offset`. A likelihood needs their `x` too."""
        eta = linear + np.reshape(offset, (-1, 1)) if np.ndim(offset) else linear
        if self.likelihood is not None:
            return self._predicted(self.likelihood, x.reshape(len(x), self.schema.inputs), eta)
        if self.name == ORDINAL:
            return np.log(class_chances(eta[:, :-1]).clip(1e-300))
        return eta if self.is_usual else self.family.mean(eta.astype(np.float64))

    def check(self, strategy: str) -> None:
        schema = self.schema
        if schema.outputs > 1:
            remedy = (
                "Make two with data.positive=[...], or use strategy=glm with "
                "strategy.family=ordinal or multinomial."
            )
            if self.name in ("gaussian", "poisson", "quasipoisson"):
                remedy = "If these are numbers, set data.task=regression."
            raise InputError(
                f"strategy={strategy} fits a number or two classes, but {schema.target} has "
                f"{listed(schema.classes or [])}. {remedy}"
            )
        if self.name == "binomial" and schema.classes is None and self.family is not PROPORTION:
            raise InputError(
                f"strategy.family=binomial needs two classes, but {schema.target} is a number. "
                "Make two with data.positive=[...]; for counts of cases, write the target as "
                "cbind(cases, total - cases); or choose another family."
            )

    @property
    def _keeps_target(self) -> bool:
        return self.is_usual or (self.name in (OWN, ORDINAL) and self.schema.classes is not None)

    def _predicted(self, likelihood: Likelihood, x: np.ndarray, eta: np.ndarray) -> np.ndarray:
        if likelihood.ones(self.schema):
            x = np.column_stack([x, np.ones(len(x))])
        rest = eta.ravel() - x @ self.theta[: x.shape[1]]  # with any client's own intercept
        values = np.reshape(likelihood.predict(self.theta, Sample(x, rest)), (len(x), 1))
        if self.schema.classes is None or self.schema.is_survival:
            return values
        return scipy.special.logit(values.clip(1e-300, 1 - 1e-16))

    def _is_near(self, y: np.ndarray, values: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """Whether the encoding of y explains how far its decoded values are from these."""
        slack = 100 * np.finfo(np.result_type(y, np.float32)).eps
        slack *= np.abs(values) + abs(self.schema.target_center) + min(1, self.schema.target_scale)
        return np.abs(values - whole) <= slack

    def _decoded(self, y: np.ndarray) -> np.ndarray:
        if self.schema.classes is not None:
            return self._values[y]
        return y.astype(np.float64) * self.schema.target_scale + self.schema.target_center

    @cached_property
    def _values(self) -> np.ndarray:
        """Two classes as numbers: their names if those are numbers, or else 0 and 1."""
        try:
            return np.array(self.schema.classes, np.float64)
        except ValueError:
            return np.arange(2.0)


def class_chances(above: np.ndarray) -> np.ndarray:
    """From the log-odds that y is above each class but the last."""
    return -np.diff(scipy.special.expit(above), axis=1, prepend=1, append=0)


# -- What a binomial or Poisson mixture predicts: Σ_k w_k μ(η_k), which is not μ(Σ_k w_k η_k).

# In a fitted model and in its file: each group's vector, the groups' weights, and each client's.
MIXTURE = "mixture/"
GROUPS, PRIOR, POSTERIOR = (MIXTURE + name for name in ("parameters", "weights", "posterior"))


def mixed_outputs(
    family: Family,
    theta: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    offset: np.ndarray | float,
) -> np.ndarray:
    """The outputs that a single linear model would need to give the mixture's mean.

    `theta` has a row for each group, and `weights` a column: for all rows of x, or for each.
    """
    eta = x.reshape(len(x), theta.shape[1] - 1) @ theta[:, :-1].T + theta[:, -1]
    shift = np.reshape(offset, (-1, 1))

    def log_mean(logs: np.ndarray) -> np.ndarray:
        return scipy.special.logsumexp(logs, axis=1, b=weights, keepdims=True)

    if family.name == "poisson":  # the offset is a factor of every group's mean
        return log_mean(eta)
    chance, other = (log_mean(scipy.special.log_expit(sign * (eta + shift))) for sign in (1, -1))
    return chance - other - shift
