"""The columns that a formula makes of a table's."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data.formula.design import EXTRA
from fedsim.data.formula.syntax import refusal
from fedsim.data.formula.terms import ANY_CLIENT, Formula
from fedsim.data.formula.variables import Variable, evaluate
from fedsim.data.readers.checks import Values
from fedsim.data.readers.column import Column
from fedsim.data.readers.spelling import name_key


class Derived:
    def __init__(self, formula: Formula, read: Callable[[str], Column]) -> None:
        """`read` gives a column of numbers by its name."""
        self._formula, self._read = formula, cache(read)
        self.warnings: list[str] = []

    def features(
        self, plain: Values, client: pd.Categorical | None, with_time: bool, is_complete: bool
    ) -> Values:
        """`plain` has the columns that the formula takes as they are, but for the client's.

        `is_complete` says that no row will be left out for a missing cell.
        """
        formula, x = self._formula, Values()
        for variable in formula.variables:
            if variable.kind == "number":
                x |= self._computed(variable)
            else:
                x[variable.name] = plain.get(variable.name, client)
        if formula.offsets:
            x[EXTRA["offset"]] = np.sum([self.values(each) for each in formula.offsets], axis=0)
        if formula.time and with_time:
            x[EXTRA["time"]] = self.values(formula.time)
        if is_complete:
            _refuse_missing_extra(x)
        return x

    def values(self, variable: Variable) -> np.ndarray:
        columns = list(map(self._read, variable.columns))
        values = evaluate(variable.value, lambda name: self._read(name).numbers())
        is_missing = np.any([column.is_missing for column in columns], axis=0)
        if (undefined := ~(np.isfinite(values) | is_missing)).any():
            problem = f"{variable.value} has no finite value. Correct it, or change data.formula."
            raise columns[0].error(undefined, problem)
        self.warnings += [
            w for column in columns for w in column.warnings if w not in self.warnings
        ]
        return np.where(is_missing, np.nan, values)

    def _computed(self, variable: Variable) -> Values:
        if not variable.knots:
            return {variable.name: self.values(variable)}
        from fedsim.data.formula.splines import natural_basis  # SciPy is slow to load

        basis = natural_basis(self.values(variable), variable.knots)
        return dict(zip(variable.names, np.ascontiguousarray(basis.T), strict=True))


def check_roles(
    formula: Formula,
    target: str,
    client: str | None,
    features: Sequence[str] | None,
    exclude: Sequence[str],
) -> None:
    """A site's operator may have set any of these, and a formula can't get round them."""
    if name_key(target) != name_key(formula.target):
        raise refusal(f"its target is {formula.target}, but data.target={target}. Drop one.")
    if name_key(formula.group or ANY_CLIENT) not in (ANY_CLIENT, name_key(client or "")):
        raise refusal(
            f"it groups by {formula.group}, but data.client={client}. The groups must be the "
            f"clients, which the word {ANY_CLIENT} always stands for."
        )
    for name in formula.columns:
        if name_key(name) in map(name_key, exclude):
            raise refusal(f"it uses {name}, which data.exclude leaves out. Drop one.")
        if features is not None and name_key(name) not in map(name_key, [*features, client or ""]):
            raise refusal(f"it uses {name}, which data.features lacks. Drop data.features.")


def _refuse_missing_extra(x: Values) -> None:
    for role, name in EXTRA.items():
        if name in x and np.isnan(x[name]).any():
            raise InputError(
                f"Some rows have no {role}, and it can't be imputed. Fill it in, or leave those "
                "rows out; in training, data.missing=drop does that."
            )
