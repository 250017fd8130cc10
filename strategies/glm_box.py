"""The ranges of a regression's terms, from the columns' public bounds."""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema
from fedsim.data.statistics import Description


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
    numbers += ([] if schema.columns else ["x"]) + ([] if schema.classes else [schema.target])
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
