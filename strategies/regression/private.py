"""Linear or logistic regression that protects rows, with intervals that allow for the noise.

The first rounds whiten the terms and come near the fit: a linear one from the products of the terms
and the target, and a logistic one by cautious steps. A last Newton step has most of the budget.
Every statistic has the bound 1: the clients divide by a radius that the request gives.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Name, Names
from fedsim.data.schema import Schema
from fedsim.data.statistics import Description
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.participation import All
from fedsim.privacy.settings import PrivateForm, Statistic
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.catalogue import GlmFamily
from fedsim.stats.families import FAMILIES, Response
from fedsim.stats.fit import Fit, to_terms
from fedsim.stats.moments import unpacked

from .glm import title_of
from .newton import rows_used
from .weights import Errors

# -- The ranges of a regression's terms, from the columns' public bounds.


@dataclass(frozen=True)
class Box:
    """(value − middle) / half is in [−1, 1], for each encoded term and lastly the target."""

    schema: Schema
    ends: np.ndarray  # of each of a table's columns, in the user's units
    target_ends: np.ndarray  # encoded
    middle: np.ndarray
    half: np.ndarray

    @classmethod
    def of(cls, schema: Schema, description: Description) -> "Box":
        ends = {name: _ends(description["columns"][name]) for name in schema.columns}
        if schema.columns:
            terms = np.reshape([_product(factors, ends) for factors in _factors(schema)], (-1, 2))
            terms = (terms.T - schema.center) / schema.scale
        else:  # an array's one pair of bounds is its scale
            terms = np.outer([-1.0, 1.0], np.ones(schema.inputs))
        target = np.array([-1.0, 1.0])  # two classes stay 0 and 1
        if schema.classes is None and schema.columns:
            target = (_ends(description["target"]) - schema.target_center) / schema.target_scale
        low, high = np.column_stack([terms, target])
        # With no intercept to absorb it, a shift would change the model.
        middle = (low + high) / 2 if schema.has_intercept else np.zeros_like(low)
        half = np.maximum(high - middle, middle - low)
        return cls(schema, np.reshape(list(ends.values()), (-1, 2)), target, middle, half)

    @property
    def arrays(self) -> Arrays:
        return {name: getattr(self, name) for name in ("ends", "target_ends", "middle", "half")}

    @property
    def size(self) -> int:
        """The number of coefficients. An intercept is the last."""
        return self.schema.inputs + self.schema.has_intercept

    def to_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """(A, b): coefficients θ in the box are the model's parameters Aθ + b."""
        inputs = self.schema.inputs
        matrix = np.diag(np.r_[1 / self.half[:-1], 1])
        matrix[inputs, :inputs] = -self.middle[:-1] / self.half[:-1]
        return self.half[-1] * matrix[:, : self.size], np.r_[np.zeros(inputs), self.middle[-1]]


def require_bounds(schema: Schema, description: Description) -> None:
    known = description.get("columns", {"x": description.get("moments")})
    known = known | {schema.target: description.get("target")}
    numbers = [name for name, levels in schema.columns.items() if levels is None]
    numbers += [] if schema.columns or schema.design else ["x"]
    numbers += [] if schema.classes else [schema.target]
    if lacking := [name for name in numbers if "bounds" not in (known.get(name) or {})]:
        raise InputError(
            f"Private glm needs bounds for {listed(lacking, 10)}, which don't come from the rows. "
            "Give them as in 'data.public={age:{low:18,high:90},sex:[F,M]}'."
        )
    if not description:
        raise InputError(
            "Private glm needs levels that don't come from the rows. List those of every column "
            "and of the target, as in 'data.public={sex:[F,M],ill:[0,1]}'."
        )


def _ends(column: Description) -> np.ndarray:
    return np.array(column.get("bounds", (0, 1)), float)  # a level's indicator is 0 or 1


def _factors(schema: Schema) -> list[list[str]]:
    """For each term, the columns that it is a product of."""
    if schema.design is not None:
        return [[name for name, _ in product] for product in schema.design["products"]]
    counts = {name: 1 if each is None else len(each) - 1 for name, each in schema.columns.items()}
    return [[name] for name, count in counts.items() for _ in range(count)]


def _product(factors: list[str], ends: dict[str, np.ndarray]) -> tuple[float, float]:
    corners: np.ndarray = np.ones(1)
    for name in factors:
        corners = np.outer([corners.min(), corners.max()], ends[name])
    return corners.min(), corners.max()


# -- Estimates and their covariance from sums that have noise of a known size.


@dataclass(frozen=True)
class NoisyMatrix:
    """A sum of squares. Its noise has the deviation `noise` on the diagonal, and 1/√2 of it off."""

    values: np.ndarray
    vectors: np.ndarray
    noise: float

    @classmethod
    def of(cls, matrix: np.ndarray, noise: float) -> "NoisyMatrix":
        return cls(*np.linalg.eigh(matrix), noise)

    @property
    def blur(self) -> float:
        """About the most that the noise moves an eigenvalue by."""
        return self.noise * math.sqrt(2 * len(self.values))

    @property
    def is_clear(self) -> bool:
        """Whether every direction stands out from the noise."""
        return bool(self.values[0] > max(self.blur, 3 * self.noise))

    def power(self, exponent: float) -> np.ndarray:
        """Of the repaired matrix, whose eigenvalues are at least half the blur."""
        return (self.vectors * np.maximum(self.values, self.blur / 2) ** exponent) @ self.vectors.T

    def nearest_values(self, guess: float) -> np.ndarray:
        """The eigenvalues that are closest to a guess, of those that the noise leaves possible."""
        return np.clip(guess, self.values - self.blur, np.maximum(self.values, 0) + self.blur)

    def noise_in_product(self, vector: np.ndarray) -> np.ndarray:
        """The covariance of the matrix's noise times a vector."""
        spread = (vector @ vector) * np.eye(len(vector)) + np.outer(vector, vector)
        return self.noise**2 / 2 * spread


def first_linear_fit(products: np.ndarray, noise: float, rows: int, has_intercept: bool) -> Arrays:
    """From the products of the terms and, lastly, the target. Its basis whitens the terms."""
    basis = NoisyMatrix.of(products[:-1, :-1] / rows, noise / rows).power(-0.5)
    point = basis @ products[:-1, -1] / rows
    to_residual = np.r_[basis @ point, -1]
    # One deviation of its noise is added, as too small a sum would narrow the intervals.
    squares = max(0, to_residual @ products @ to_residual) + noise * (to_residual @ to_residual)
    # The intercept's square counts the complete rows.
    complete = min(rows, products[-2, -2]) if has_intercept else rows
    dispersion = min(1, squares / max(1, complete - len(point)))  # the target is in [−1, 1]
    return {"basis": basis, "point": point, "dispersion": np.array(dispersion)}


def last_newton_step(
    state: Arrays, gradient: np.ndarray, noise: float, curvature: NoisyMatrix, is_linear: bool
) -> Arrays:
    """The step Δ undoes the earlier rounds' noise, so only its own is left.

    Var = σ²H⁻¹ + H⁻¹[s_g²I + (s_H²/2)(‖Δ‖²I + ΔΔᵀ)]H⁻¹
    """
    inverse = curvature.power(-1)
    step = inverse @ gradient
    from_noise = noise**2 * np.eye(len(step)) + curvature.noise_in_product(step)
    covariance = state["dispersion"] * inverse + inverse @ from_noise @ inverse
    # ‖Δ‖² is the mean squared change in log-odds, and up to half of it is left as an error.
    converged = is_linear or step @ step / 2 < math.sqrt(np.trace(covariance))
    return {
        "point": state["point"] + step,
        "covariance": covariance,
        "clear": np.array(curvature.is_clear),
        "converged": np.array(converged),
    }


# -- The rounds, and the tables in the layout of the plain fit's.

HIDDEN = (
    "the noise hides some combination of the terms, and the estimates may be far off. Use fewer "
    "terms, tighter bounds, more rows or a larger privacy.epsilon, and leave out rare levels and "
    "collinear columns."
)
UNSETTLED = (
    "the fit had not settled in its fixed number of steps. That happens where the noise is large, "
    "one class is very rare, or the terms nearly separate the classes. Use fewer terms, more rows "
    "or a larger privacy.epsilon."
)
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
    family: GlmFamily = "auto"
    errors: Errors = "auto"
    against: str | None = None
    contrast: Names | None = None
    standardise: Name | None = None
    likelihood: Any = None

    unit = "example"
    default_rounds = len(LOGISTIC_PHASES)
    needs_every_client = True
    declaration = Declaration(
        works_from_bounds=True,
        formula_parts=("no intercept", "offset"),  # `check` refuses an offset, in its own words
    )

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
        bound = radius * RESIDUAL if is_linear else radius
        gradient, noise = self._sum(reply, phase, "gradient", bound)
        if self.finished(state):
            return state | last_newton_step(state, gradient, noise, curvature, is_linear)
        return state | self._cautious_step(state, gradient, noise, curvature)

    def finished(self, state: Arrays) -> bool:
        return int(state["round"]) == len(self._phases)

    def fitted(self, state: Arrays) -> Arrays:
        matrix, shift = self._box.to_parameters()
        return {"parameters": matrix @ state["basis"] @ state["point"] + shift}

    def report(self, state: Arrays) -> Report:
        schema = self.federation.schema
        response = Response(schema, self.family)
        kept = slice(0 if schema.has_intercept else 1, None)
        to_parameters = self._box.to_parameters()[0] @ state["basis"]
        change = to_terms(schema)[kept]
        covariance = change @ (to_parameters @ state["covariance"] @ to_parameters.T) @ change.T
        converged, warnings = bool(state["converged"]), []
        if not (state["clear"] and converged):
            covariance[:] = np.nan
            warnings.append(f"There are no intervals, as {UNSETTLED if state['clear'] else HIDDEN}")
        terms = ["intercept", *schema.terms][kept]
        estimates = schema.coefficients(self.fitted(state)["parameters"][None])[0, kept]
        statistics = {"family": response.family.name, "errors": "model", "converged": converged}
        statistics |= {"intervals_withheld": bool(warnings)} | rows_used(self.federation)
        fit = Fit(terms, estimates, covariance, None, response.family.ratio, statistics, warnings)
        fit.title = f"{title_of(response)}, of complete rows, with errors that allow for the noise"
        return Report(**fit.report())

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
        if self.family in FAMILIES or self.family == "auto":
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
        if self.family not in ("auto", Response(schema).family.name):
            raise InputError(
                "Private glm fits a number as gaussian, and two classes as binomial. "
                f"Leave strategy.family={self.family} out, or use privacy=none."
            )
        if self.likelihood is not None:
            raise InputError(
                "Private glm knows no bound on the derivatives of strategy.likelihood. "
                "Leave that out, or use privacy=none."
            )
        for key in ("against", "contrast", "standardise"):
            if getattr(self, key) is not None:
                raise InputError(f"Private glm has no strategy.{key}. Leave it out, or privacy.")
        if self.errors not in ("auto", "model"):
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
