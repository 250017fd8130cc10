"""A target as a family models it, and a linear model's outputs as predictions of it.

A method that fits counts makes its model's output the log of the mean count, less any offset.
Its `fitted` adds `Response.mark`, so that scores and `fedsim predict` take the mean count.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.data.task import Regression, Task
from fedsim.protocol.messages import from_json_array, to_json_array
from fedsim.stats.families import FAMILIES, Family

FamilyName = Literal["auto", "gaussian", "binomial", "poisson"]
FAMILY = "family"  # in a fitted model, and in its file's notes


@dataclass(frozen=True)
class Response:
    schema: Schema
    name: str = "auto"  # of the family

    @classmethod
    def marked(cls, schema: Schema, fitted: Arrays) -> "Response":
        return cls(schema, from_json_array(fitted[FAMILY]) if FAMILY in fitted else "auto")

    @property
    def mark(self) -> Arrays:
        return {} if self.is_usual else {FAMILY: to_json_array(self.name)}

    @property
    def family(self) -> Family:
        usual = "gaussian" if self.schema.classes is None else "binomial"
        return FAMILIES[usual if self.name == "auto" else self.name]

    @property
    def is_usual(self) -> bool:
        """Whether the family is the one that the schema's task implies."""
        return self.family is Response(self.schema).family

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
        if self.is_usual:
            return schema.task
        mean = schema.target_mean if schema.classes is None else self._values @ self._shares
        return Regression(target=schema.target, shape=(), mean=mean, center=0.0, scale=1.0)

    def target(self, y: np.ndarray) -> np.ndarray:
        """From the encoded target. Counts are whole again, and other numbers stay scaled."""
        if self.is_usual:
            return y
        return np.rint(self._decoded(y)) if self.name == "poisson" else self._decoded(y)

    def not_counts(self, y: np.ndarray) -> int:
        """How many encoded targets are negative, or further from whole than rounding explains."""
        values, schema = self._decoded(y), self.schema
        slack = 100 * np.finfo(np.result_type(y, np.float32)).eps
        slack *= np.abs(values) + abs(schema.target_center) + 1
        return int(np.count_nonzero(np.abs(values - np.rint(values).clip(0)) > slack))

    def offset(self, rows: Rows) -> np.ndarray | float:
        """What the formula adds to each row's linear predictor."""
        return rows.extra.get("offset", 0.0) / self.units.target_scale

    def outputs(self, linear: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        """From the model's outputs, and the rows' `offset`."""
        eta = linear + np.reshape(offset, (-1, 1)) if np.ndim(offset) else linear
        return eta if self.is_usual else self.family.mean(eta.astype(np.float64))

    def check(self, strategy: str) -> None:
        schema = self.schema
        if schema.outputs > 1:
            remedy = "Make two with data.positive=[...], or use strategy=fedavg."
            if self.name in ("gaussian", "poisson"):
                remedy = "If these are numbers, set data.task=regression."
            raise InputError(
                f"strategy={strategy} fits a number or two classes, but {schema.target} has "
                f"{listed(schema.classes or [])}. {remedy}"
            )
        if self.name == "binomial" and schema.classes is None:
            raise InputError(
                f"strategy.family=binomial needs two classes, but {schema.target} is a number. "
                "Make two with data.positive=[...], or choose another family."
            )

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

    @property
    def _shares(self) -> np.ndarray:
        return np.array(self.schema.class_shares)
