"""Regressions of a target with three classes or more.

ordinal       logit P(y ≤ k) = cut_k − η          as R's polr
multinomial   log P(y = k) / P(y = 0) = η_k       as R's multinom
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy  # it loads `special` on first use

from fedsim.data.schema import Schema, log_probabilities
from fedsim.stats.families import class_chances
from fedsim.stats.fit import to_terms
from fedsim.stats.likelihood import Derivatives, Layout, Sample, Scored


@dataclass
class Ordinal(Scored):
    """With a and b the cuts above and below y, less η, and F the logistic function:

    P(y) = F(a) − F(b) = F(a) F(−b) (1 − e^(b − a))
    """

    is_alone: bool = False  # whether the rows that it is given are all that it is fitted to

    intercept = False
    ratio = "odds_ratio"
    longest_step = 2.0

    def start(self, schema: Schema) -> dict[str, float]:
        cuts = scipy.special.logit(np.cumsum(schema.class_shares or [])[:-1])
        return dict(zip(map("|".join, pairwise(schema.classes or [])), cuts, strict=True))

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        special, (a, b, to_a, to_b) = scipy.special, self._bounds(theta, rows)
        with np.errstate(divide="ignore"):  # cuts that are out of order give a step to take back
            value = special.log_expit(a) + special.log_expit(-b) + np.log(-np.expm1(b - a))
            gap = 1 / np.expm1(a - b)
        curvature = rows.squares(to_a, special.expit(a) * special.expit(-a))
        curvature += rows.squares(to_b, special.expit(b) * special.expit(-b))
        curvature += rows.squares(to_a - to_b, gap * (1 + gap))
        return rows.total(value), rows.total(self.scores(theta, rows)), curvature

    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        a, b, to_a, to_b = self._bounds(theta, rows)
        with np.errstate(divide="ignore"):
            gap = 1 / np.expm1(a - b)
        by_a, by_b = scipy.special.expit(-a) + gap, -scipy.special.expit(b) - gap
        return to_a * by_a[:, None] + to_b * by_b[:, None]

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return class_chances(rows.linear(theta)[:, None] - theta[rows.x.shape[1] :])

    def layout(self, schema: Schema) -> Layout:
        layout = super().layout(schema)
        layout.change[schema.inputs :, : schema.inputs] = -to_terms(schema)[0, :-1]  # uncentred
        return layout

    def _bounds(self, theta: np.ndarray, rows: Sample) -> tuple[np.ndarray, ...]:
        """a and b, and their derivatives by θ."""
        eta, cuts = rows.linear(theta), np.r_[-np.inf, theta[rows.x.shape[1] :], np.inf]
        by_cut, below = np.eye(len(cuts))[:, 1:-1], rows.y
        if self.is_alone:  # around a class that has no rows, two free cuts would cross
            present, places = np.unique(rows.y, return_inverse=True)
            below = np.r_[0, present + 1][places]
        to_a, to_b = (np.column_stack([-rows.x, by_cut[k]]) for k in (rows.y + 1, below))
        return cuts[rows.y + 1] - eta, cuts[below] - eta, to_a, to_b


class Multinomial(Scored):
    """θ has the coefficients of each class but the first, one class after another."""

    ratio = "odds_ratio"
    longest_step = 2.0

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        log_p = _log_chances(theta, rows)
        chances = np.exp(log_p[:, 1:]).T
        curvature = [
            [rows.squares(rows.x, p * ((j == k) - q)) for k, q in enumerate(chances)]
            for j, p in enumerate(chances)
        ]
        value = rows.total(log_p[np.arange(len(log_p)), rows.y])
        return value, rows.total(self.scores(theta, rows)), np.block(curvature)

    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        chances = self.predict(theta, rows)
        residuals = (np.eye(chances.shape[1])[rows.y] - chances)[:, 1:]
        return (residuals[:, :, None] * rows.x[:, None]).reshape(len(chances), -1)

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return np.exp(_log_chances(theta, rows))

    def layout(self, schema: Schema) -> Layout:
        one, classes = super().layout(schema), (schema.classes or [])[1:]
        count, width = len(classes), len(one.terms)
        return replace(
            one,
            terms=one.terms * count,
            order=(one.order + width * np.arange(count)[:, None]).ravel(),
            change=np.kron(np.eye(count), one.change),
            coefficients=count * width,
            classes=np.repeat(classes, width).tolist(),
        )


def _log_chances(theta: np.ndarray, rows: Sample) -> np.ndarray:
    eta = rows.x @ theta.reshape(-1, rows.x.shape[1]).T
    return log_probabilities(np.pad(eta, ((0, 0), (1, 0))))
