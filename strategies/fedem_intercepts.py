"""Each group's intercept at a typical row, for columns such as a year that are never near 0."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.data.schema import Schema

FAR = 5.0  # standard deviations between a column's mean and 0
MOST_NAMED = 2  # columns whose values fit in a cell of the table


@dataclass(frozen=True)
class TypicalRow:
    schema: Schema
    encoded: np.ndarray
    deviations: np.ndarray  # of the encoded columns
    name: str

    @classmethod
    def at_means(cls, schema: Schema, moments: np.ndarray) -> "TypicalRow":
        """From the moments of (x, 1, y)."""
        means, squares = (sums[:-2] / moments[-2, -2] for sums in (moments[-2], np.diag(moments)))
        return cls(schema, means, np.sqrt(np.maximum(squares - means**2, 0)), "the columns' means")

    @classmethod
    def at_centres(cls, schema: Schema) -> "TypicalRow":
        """For a private run, which knows only the schema."""
        return cls(schema, np.zeros(schema.inputs), np.ones(schema.inputs), "the columns' centres")

    @property
    def values(self) -> dict[str, float]:
        """In the user's units, by term."""
        scales = self.schema.target_scale / self.schema.to_user_units()[0]
        return dict(zip(self.schema.terms, (self._from_zero * scales).tolist(), strict=True))

    @property
    def to_intercept(self) -> np.ndarray:
        """A change of θ changes the intercept by its product with this."""
        return self.schema.target_scale * np.r_[self.encoded, 1]

    def intercepts(self, theta: np.ndarray) -> np.ndarray:
        return theta @ self.to_intercept + self.schema.target_center

    def shown(
        self, title: str, table: pd.DataFrame, intercepts: pd.DataFrame, note: str = ""
    ) -> dict[str, pd.DataFrame]:
        """The table of coefficients, with these `intercepts` if its own are far from any row."""
        far = np.abs(self._from_zero) > FAR * self.deviations
        if not far.any():
            return {f"{title}. {note}" if note else title: table}
        place = ", ".join(f"{term} = {value:.5g}" for term, value in self.values.items())
        place = place if len(far) <= MOST_NAMED else self.name
        table, first_rows = table.copy(), table.index[:: len(far) + 1]
        for name, values in intercepts.assign(term=f"intercept at {place}").items():
            table.loc[first_rows, name] = values.to_numpy()
        where = (
            f"The intercepts are at {self.name}, as 0 is far from the values of "
            f"{listed(np.array(self.schema.terms)[far])}; coefficients.csv has those at 0."
        )
        return {f"{title}. {where} {note}".strip(): table}

    @property
    def _from_zero(self) -> np.ndarray:
        """How far the row is from the user's 0, in encoded units."""
        return self.encoded - self.schema.to_user_units()[1][:-1] / self.schema.target_scale
