"""Inverse-probability weights, which each client computes from an earlier fit's coefficients."""

import numpy as np
import pandas as pd
import scipy  # it loads `special` on first use
from pydantic import BaseModel, FiniteFloat

from fedsim.base.errors import InputError
from fedsim.base.settings import Name, Names
from fedsim.data.formula.design import BALANCED, EXTRA, Design, term_name
from fedsim.data.formula.terms import Formula, parse
from fedsim.data.tables.sheet import Values


class Propensity(BaseModel, extra="forbid"):
    """A logistic regression of the treatment. `data.weights=FOLDER` stands for that run's."""

    formula: str
    treatment: tuple[Name, Name]  # the untreated class, and the treated one
    columns: dict[Name, Names | None]
    products: list[list[tuple[Name, Name | None]]]
    slopes: list[FiniteFloat]
    intercept: FiniteFloat | dict[Name, FiniteFloat]  # one, or each client's

    @property
    def parsed(self) -> Formula:
        return parse(self.formula)

    @property
    def balanced(self) -> dict[str, tuple[str, str | None]]:
        """By name, the column and level of the treatment, and then of each covariate."""
        factors: list[tuple[str, str | None]] = [(self.parsed.response.name, self.treatment[1])]
        for name, levels in self.columns.items():
            if not levels:
                factors.append((name, None))
            else:
                shown = levels[1:] if len(levels) == 2 else levels  # one of two is enough
                factors += [(name, level) for level in shown]
        return {term_name([list(factor)]): factor for factor in factors}

    def weigh(self, x: Values, treatment: pd.Categorical, client: pd.Categorical | None) -> Values:
        """The weights, and the columns whose balance shows how well they work.

        `x` has the formula's variables. A row that the fit can't predict gets no weight.
        """
        table = pd.DataFrame(x | {self.parsed.response.name: treatment})
        design = Design([[list(f) for f in each] for each in self.products], True, [], None)
        inputs = design.encode(table, self.columns, [np.nan] * len(self.slopes))
        eta = inputs @ self.slopes + x.get(EXTRA["offset"], 0) + self._intercepts(client)
        sign = np.array([-1, 1, np.nan])[treatment.set_categories(self.treatment).codes]
        with np.errstate(divide="ignore"):
            columns: Values = {EXTRA["weight"]: 1 / scipy.special.expit(sign * eta)}
        if np.isinf(columns[EXTRA["weight"]]).any():
            raise InputError(
                "data.weights: its fit gives some rows no chance of the treatment that they had. "
                "Fit it to these rows, or with fewer terms."
            )
        for shown, (name, level) in self.balanced.items():
            values = table[name].values
            if level is not None:  # as categories, so that a site counts them
                codes = np.where(pd.isna(values), -1, values == level)
                values = pd.Categorical.from_codes(codes, ["0", "1"])
            columns[BALANCED + shown] = values
        return columns

    def _intercepts(self, client: pd.Categorical | None) -> np.ndarray | float:
        if not isinstance(self.intercept, dict):
            return self.intercept
        if client is None or not client.categories.isin(self.intercept).all():
            raise InputError(
                "data.weights: its fit has site intercepts, but none for some of these clients. "
                "Fit it to the same clients."
            )
        return client.categories.map(self.intercept).to_numpy(float)[client.codes]
