"""The columns that a formula makes of a table's."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data.formula.arithmetic import evaluate
from fedsim.data.formula.design import EXTRA
from fedsim.data.formula.syntax import refusal
from fedsim.data.formula.terms import ANY_CLIENT, Formula
from fedsim.data.formula.variables import CONDITION_LEVELS, Variable
from fedsim.data.readers.checks import Values, case_warnings
from fedsim.data.readers.column import Column, Kind
from fedsim.data.readers.frame import read_frame
from fedsim.data.readers.sheet import Layout
from fedsim.data.readers.spelling import name_key
from fedsim.data.readers.times import has_dates, read_days


class Derived:
    def __init__(
        self,
        formula: Formula,
        read: Callable[[str, Kind], Column],
        date_format: str | None,
        whole: bool,
    ) -> None:
        """Rows that aren't the `whole` may lack a level that a condition names."""
        self._formula, self._read = formula, cache(read)
        self._date_format, self._whole = date_format, whole
        self._used: list[Column] = []  # by the variable at hand
        self.warnings: list[str] = []

    def features(
        self, plain: Values, client: pd.Categorical | None, with_time: bool, is_complete: bool
    ) -> Values:
        """`plain` has the columns that the formula takes as they are, but for the client's.

        `is_complete` says that no row will be left out for a missing cell.
        """
        formula, x = self._formula, Values()
        for variable in formula.variables:
            if variable.is_computed:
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

    def target(self) -> Column:
        """A computed target, as if the file held it."""
        name = self._formula.response.name
        frame = pd.DataFrame(self._computed(self._formula.response))
        return Column([read_frame(frame, Layout(expected=[name]))], name, [])

    def values(self, variable: Variable) -> np.ndarray:
        self._used = []
        values = evaluate(variable.value, self)
        is_missing = np.any([column.is_missing for column in self._used], axis=0)
        if (undefined := ~(np.isfinite(values) | is_missing)).any():
            problem = f"{variable.value} has no finite value. Correct it, or change data.formula."
            raise self._used[0].error(undefined, problem)
        self._warn([warning for column in self._used for warning in column.warnings])
        return np.where(np.isfinite(values), values, np.nan)

    def numbers(self, name: str) -> np.ndarray:
        column = self._column(name, "numbers")
        if column.words and set(column.words) <= set(CONDITION_LEVELS):
            return self.equal(name, "True")
        if column.words and has_dates(column, None):
            raise column.error_at_word(
                column.words[0],
                "is a date. A formula takes the days between two columns of dates, as in "
                "Surv(end - start, event).",
            )
        return column.numbers()

    def equal(self, name: str, level: str) -> np.ndarray:
        column = self._column(name, "categories")
        values = column.categories(limited=False)
        matches = values.isin(column.levels_for(level)) & ~column.coded_otherwise([level], values)
        if self._whole and not matches.any() and level not in CONDITION_LEVELS:
            raise refusal(f"{name} has no level {level}. It has {listed(values.categories, 20)}.")
        self._warn(case_warnings({name: values}))
        return np.where(column.is_missing, np.nan, matches)

    def days(self, first: str, second: str) -> list[np.ndarray] | None:
        columns = [self._column(name, "numbers") for name in (first, second)]
        filled = [column for column in columns if not column.is_missing.all()]
        if not (filled and all(has_dates(column, self._date_format) for column in filled)):
            return None
        return [read_days(column, self._date_format) for column in columns]

    def _column(self, name: str, kind: Kind) -> Column:
        self._used.append(self._read(name, kind))
        return self._used[-1]

    def _warn(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys(self.warnings + warnings))

    def _computed(self, variable: Variable) -> Values:
        if variable.kind == "condition":
            codes = np.nan_to_num(self.values(variable), nan=-1).astype(np.int8)
            levels = pd.Categorical.from_codes(codes, CONDITION_LEVELS)
            return {variable.name: levels.remove_unused_categories()}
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
