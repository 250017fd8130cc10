"""A regression model as its formulas alone. All models share the solver and the tables."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim.base import settings
from fedsim.base.errors import InputError
from fedsim.data.schema import Schema
from fedsim.stats.fit import to_terms

Derivatives = tuple[Any, np.ndarray, np.ndarray]  # the value, the gradient and the curvature


@dataclass(frozen=True)
class Sample:
    """The rows of some whole clients, one client after another."""

    x: np.ndarray  # standardised; `Likelihood.ones` says whether a column of ones comes last
    offset: np.ndarray | float  # the rest of the linear predictor
    # Rows to predict have none of these.
    y: Any = None
    time: Any = None  # of Surv(time, event), where y is the event
    sizes: Any = None  # each client's number of rows; with strata(), each stratum's
    entry: Any = None  # of Surv(entry, time, event)
    weights: Any = 1.0  # each multiplies its row's term

    def linear(self, theta: np.ndarray) -> np.ndarray:
        """η. Any further parameters, at the end of θ, take no part."""
        return self.x @ theta[: self.x.shape[1]] + self.offset

    def total(self, terms: np.ndarray) -> np.ndarray:
        """The weighted sum over the rows."""
        return np.broadcast_to(self.weights, len(terms)) @ terms

    def squares(self, columns: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        return columns.T @ (columns * (self.weights * curvature)[:, None])


@dataclass(frozen=True)
class Layout:
    """θ as the rows of coefficients.csv."""

    terms: list[str]
    order: np.ndarray  # each term's place in θ
    change: np.ndarray  # the matrix from θ to the terms, in the user's units
    coefficients: int  # so many of the first terms belong to columns
    classes: list[str] | None = None  # of each term, in a model with an equation for each


class Likelihood(ABC):
    """A regression model, named by `strategy.likelihood._target_`. Its fields are keys there.

    θ has a coefficient for each column of `rows.x`, and then the further parameters of `start`.
    `rows.y` is a number in the table's units, or 0 and 1 for two classes.

    Attributes:
        by_row: Set it if a row's term depends on θ only through η = `rows.linear(theta)`, and give
            the derivatives by η. Then robust and cluster errors and site intercepts work too.
        intercept: Clear it if adding a constant to η changes nothing, as in Cox's model.
        ratio: The name of an exponentiated coefficient, if it has one, such as `odds_ratio`.

    Example:
        class Waiting(fedsim.Likelihood):
            by_row = True

            def derivatives(self, theta, rows):
                eta = rows.linear(theta)
                share = rows.y / np.exp(eta)
                return -eta - share, share - 1, share

            def predict(self, theta, rows):
                return np.exp(rows.linear(theta))
    """

    by_row: ClassVar[bool] = False
    intercept: ClassVar[bool] = True
    ratio: ClassVar[str | None] = None
    longest_step: ClassVar[float | None] = None  # of η, where Newton's method may overshoot wildly

    def start(self, schema: Schema) -> dict[str, float]:
        """The further parameters by name, with their first values. Coefficients start at zero.

        Args:
            schema: Has the `target`, its `classes`, `target_mean` and `target_variance`.

        Example:
            return {"log_sigma": np.log(schema.target_variance) / 2}
        """
        return {}

    @abstractmethod
    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        """The log-likelihood, its gradient, and the observed or expected information.

        They are a number, a vector and a matrix, summed over the rows. With `by_row`, each is an
        array with a number for every row, and no curvature may be negative.

        Args:
            theta: Where to take them.
            rows: Of whole clients, with `x`, `y`, `offset`, `time` and the clients' `sizes`.

        Example:
            residuals = rows.y - rows.linear(theta)
            return -residuals @ residuals / 2, rows.x.T @ residuals, rows.x.T @ rows.x
        """

    @abstractmethod
    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """For each row, its prediction. For two classes, that is the chance of the second.

        Args:
            theta: As it was fitted.
            rows: With only `x` and `offset`.

        Example:
            return rows.linear(theta)
        """

    def ones(self, schema: Schema) -> bool:
        """Whether `rows.x` ends in a column of ones. Otherwise any intercept is in the offset."""
        return self.intercept and schema.has_intercept and not self.by_row

    def layout(self, schema: Schema) -> Layout:
        inputs, ones, further = schema.inputs, int(self.ones(schema)), list(self.start(schema))
        width = inputs + ones
        change = np.eye(width + len(further))
        change[:width, :width] = to_terms(schema)[1 - ones :, :width]
        terms = ["intercept"] * ones + [*schema.terms, *further]
        return Layout(terms, np.r_[inputs:width, :inputs, width : len(terms)], change, width)


class Scored(Likelihood):
    """One that heeds `rows.weights`, and can have robust errors though it isn't `by_row`."""

    @abstractmethod
    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """Each row's part in the gradient, before its weight."""

    def information(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """That whose inverse is the estimates' covariance."""
        return self.derivatives(theta, rows)[2]

    def measures(self, theta: np.ndarray, rows: Sample) -> dict[str, Any]:
        """Sums for the summary."""
        return {}


def summed_by(groups: np.ndarray | None, terms: np.ndarray) -> np.ndarray:
    """The rows of each group added up, with groups numbered from 0. None keeps the rows apart."""
    return terms if groups is None else pd.DataFrame(terms).groupby(groups).sum().to_numpy()


def named_likelihood(block: Any) -> Likelihood:
    """From the config's `strategy.likelihood`. Whatever else it may name is never called."""
    key = "strategy.likelihood"
    if not isinstance(block, dict):
        raise InputError(f"Name the class as in {key}._target_={block}.")
    found = settings.locate(block.get("_target_"), f"{key}._target_")
    if not (isinstance(found, type) and issubclass(found, Likelihood)) or found.__abstractmethods__:
        raise InputError(
            f"{key}._target_ must name a subclass of fedsim.Likelihood that has `derivatives` "
            "and `predict`."
        )
    return settings.build(key, block)
