"""Linear or logistic regression that protects rows, with intervals that allow for the noise.

The first rounds whiten the terms and come near the fit: a linear one from the products of the terms
and the target, and a logistic one by cautious steps. A last Newton step has most of the budget.
Every statistic has the bound 1: the clients divide by a radius that the request gives.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.report import Report
from fedsim.method.strategy import Strategy
from fedsim.participation import All
from fedsim.privacy.form import PrivateForm, Statistic
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.response import FamilyName, Response
from fedsim.stats.symmetric import unpacked

from .glm_box import Box, require_bounds
from .glm_noisy import NoisyMatrix, first_linear_fit, last_newton_step
from .glm_private_report import private_report

MOST_COLUMNS = 200  # each row's terms have half the square of this many numbers
PASSES, STEPS = 2, 6
LINEAR = (
    Statistic("products", "squares", 1, 0.2),
    Statistic("residuals", "gradient", 1, 0.55),
    Statistic("residuals", "curvature", 1, 0.25),
)
LOGISTIC = (
    Statistic("whiten", "squares", 1, 0.08, PASSES),
    Statistic("step", "gradient", 1, 0.2, STEPS),
    Statistic("step", "curvature", 1, 0.07, STEPS),
    Statistic("last_step", "gradient", 1, 0.4),
    Statistic("last_step", "curvature", 1, 0.25),
)
LOGISTIC_PHASES = ("whiten",) * PASSES + ("step",) * STEPS + ("last_step",)
RESIDUAL = 1.5  # that a row at the radius may have at full weight, in half-ranges of the target
USUAL_CURVATURE = 0.17  # μ(1 − μ) of a row, where the noise hides it


@dataclass(kw_only=True)
class PrivateGlm(Strategy):
    site_intercepts: bool
    family: FamilyName = "auto"
    errors: Literal["model", "robust", "cluster"] = "model"

    unit = "example"
    default_rounds = len(LOGISTIC_PHASES)
    needs_every_client = True
    works_from_bounds = True
    formula_parts = ("no intercept", "offset")  # `check` refuses an offset, in its own words

    def private_form(self) -> PrivateForm:
        return PrivateForm(statistics=LOGISTIC if self._is_logistic else LINEAR)

    def initial_state(self) -> Arrays:
        """The coefficients in the box are basis · point."""
        size = self._box.size
        return {
            "round": np.array(0),
            "basis": np.eye(size),
            "point": np.zeros(size),
            "dispersion": np.array(1.0),
            "information": np.array(float(self.federation.units)),  # in usual logistic rows
        }

    def request(self, state: Arrays) -> Request:
        arrays = {name: state[name] for name in ("basis", "point")} | self._box.arrays
        arrays |= {"radius": np.array(self._radius(state)), "residual": np.array(RESIDUAL)}
        return Request(self._phases[int(state["round"])], arrays)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        phase, rows = self._phases[int(state["round"])], self.federation.units
        radius, state = self._radius(state), state | {"round": np.array(state["round"] + 1)}
        if phase == "products":
            products, noise = self._sum(reply, phase, "squares", self._box.size + 1)
            has_intercept = self.federation.schema.has_intercept
            state |= first_linear_fit(unpacked(products), noise, rows, has_intercept)
            # Small residuals make the intervals narrow, and so leave less room for noise.
            room = min(1, 4 * float(state["dispersion"]))
            return state | {"information": np.array(4 * rows * room)}
        if phase == "whiten":
            squares, noise = self._sum(reply, phase, "squares", radius**2 / rows)
            whitening = NoisyMatrix.of(unpacked(squares), noise).power(-0.5)
            return state | {"basis": state["basis"] @ whitening}
        is_linear = phase == "residuals"
        squares, noise = self._sum(reply, phase, "curvature", radius**2 / (1 if is_linear else 4))
        curvature = NoisyMatrix.of(unpacked(squares), noise)
        gradient, noise = self._sum(
            reply, phase, "gradient", radius * (RESIDUAL if is_linear else 1)
        )
        if self.finished(state):
            return state | last_newton_step(state, gradient, noise, curvature, is_linear)
        return state | self._cautious_step(state, gradient, noise, curvature)

    def finished(self, state: Arrays) -> bool:
        return int(state["round"]) == len(self._phases)

    def fitted(self, state: Arrays) -> Arrays:
        matrix, shift = self._box.to_parameters()
        return {"parameters": matrix @ state["basis"] @ state["point"] + shift}

    def report(self, state: Arrays) -> Report:
        matrix = self._box.to_parameters()[0] @ state["basis"]
        return private_report(
            self.federation,
            Response(self.federation.schema, self.family),
            self.fitted(state)["parameters"],
            matrix @ state["covariance"] @ matrix.T,
            clear=bool(state["clear"]),
            converged=bool(state["converged"]),
        )

    @cached_property
    def _box(self) -> Box:
        return Box.of(self.federation.schema, self.federation.description)

    @property
    def _is_logistic(self) -> bool:
        # An audit asks for the form before there is a federation.
        has_classes = hasattr(self, "federation") and self.federation.schema.classes is not None
        return has_classes or self.family == "binomial"

    @property
    def _phases(self) -> tuple[str, ...]:
        return LOGISTIC_PHASES if self._is_logistic else ("products", "residuals")

    def _sum(self, reply: Reply, phase: str, name: str, scale: float) -> tuple[np.ndarray, float]:
        """A statistic in its own units, and the deviation of its noise."""
        (each,) = (s for s in self.private_form().statistics if (s.phase, s.name) == (phase, name))
        noise = self.federation.unit_noise * math.sqrt(each.releases / each.share)
        return scale * np.atleast_1d(reply[name]), scale * noise

    def _radius(self, state: Arrays) -> float:
        """A whitened row's norm is about √size. More is allowed while its noise stays slight."""
        size, noise = self._box.size, self.federation.unit_noise
        if self._phases[int(state["round"])] == "whiten":
            return math.sqrt(size) * (1.3 if state["round"] else 1)
        affordable = state["information"] * min(0.01 / noise**2, 0.005 / (noise * math.sqrt(size)))
        return math.sqrt(max(1.21 * size, float(affordable)))

    def _cautious_step(
        self, state: Arrays, gradient: np.ndarray, noise: float, curvature: NoisyMatrix
    ) -> Arrays:
        """Newton's where the noise allows. Steps that are mostly noise are averaged."""
        number = int(state["round"]) - PASSES
        usual = 0.25 if number == 1 else USUAL_CURVATURE  # all rows start at μ = ½
        values = curvature.nearest_values(usual * self.federation.units)
        signal = 1 - len(gradient) * noise**2 / (gradient @ gradient)
        step = curvature.vectors @ (gradient @ curvature.vectors / values)
        return {
            "point": state["point"] + max(signal, 1 / number) * step,
            "information": np.array(values.mean() / USUAL_CURVATURE),
        }

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        federation.require_linear("glm")
        Response(schema, self.family).check("glm")
        self._refuse_unsupported()
        if not isinstance(federation.participation, All):
            raise InputError(
                "Private glm takes every row in each round, so there are no turns to sample or to "
                "correlate. Use privacy=gaussian participation=all."
            )
        require_bounds(schema, federation.description)
        if schema.inputs > MOST_COLUMNS:
            raise InputError(
                f"Private glm takes up to {MOST_COLUMNS} columns, not {schema.inputs:,}. "
                "Use fewer, or strategy=dp_sgd."
            )
        if federation.rounds < len(self._phases):
            raise InputError(
                f"This private fit has no result before round {len(self._phases)}. "
                "Leave rounds out."
            )

    def _refuse_unsupported(self) -> None:
        schema = self.federation.schema
        if not Response(schema, self.family).is_usual:
            raise InputError(
                "Private glm fits a number as gaussian, and two classes as binomial. "
                f"Leave strategy.family={self.family} out, or use privacy=none."
            )
        if self.errors != "model":
            raise InputError(
                f"Private glm has no {self.errors} errors. "
                "Leave strategy.errors out, or use privacy=none."
            )
        if self.site_intercepts:
            raise InputError(
                "Private glm has no strategy.site_intercepts. Give the site as a column of "
                "categories, with its levels in data.public, or use privacy=none."
            )
        if "offset" in schema.extra_names:
            raise InputError(
                "Private glm can't fit offset(). Make it an ordinary term of data.formula, "
                "with bounds, or use privacy=none."
            )
