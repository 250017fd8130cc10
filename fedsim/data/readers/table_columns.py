"""Which of a table's columns are read, and as what."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.data.formula.terms import Formula
from fedsim.data.readers import derived
from fedsim.data.readers.checks import Values, check_encoded_size
from fedsim.data.readers.column import Column, Kind
from fedsim.data.readers.sheet import Sheet
from fedsim.data.readers.spelling import name_key
from fedsim.data.readers.table_settings import TableSettings, without


@dataclass(kw_only=True)
class TableColumns(TableSettings):
    def _choose_features(self, sheets: list[Sheet], training_files: int) -> list[str]:
        roles = {"target": self.target, "client": self.client, "split": self.time_column}
        for sheet in sheets:
            for key, name in roles.items():
                if name is not None:
                    sheet.require(name, f"data.{key}")
        hints = {"exclude": self.exclude, "categorical": self.categorical}
        hints |= {"as_written": self.as_written, "na_values": list(self.na_values)}
        for key, names in hints.items():
            for name in names:
                if not any(sheet.has(name) for sheet in sheets):
                    sheets[0].require(name, f"data.{key}")

        features, reason = without(self.features or [], self.exclude), "data.features"
        if self.formula is not None:
            reason = "data.formula"
        if self.features is None:
            left_out = ["", self.target, self.client or "", *self.exclude]
            typed = {name_key(n): n for n in [*self.as_written, *self.na_values, *self.categorical]}
            features = [typed.get(name_key(n), n) for n in without(sheets[0].names, left_out)]
            reason = f"{sheets[0].file} has it; data.exclude would leave it out"
            for sheet in sheets[1:training_files]:
                for name in without(sheet.names, left_out):
                    sheets[0].require(name, f"{sheet.file} has it; data.exclude would leave it out")
        for sheet in sheets:
            for name in features:
                sheet.require(name, reason)
        return features

    def _column(self, sheets: list[Sheet], name: str, kind: Kind = "auto") -> Column:
        key = name_key(name)
        na_values = next((v for n, v in self.na_values.items() if name_key(n) == key), [])
        if self.keeps_as_written(name):
            kind = "as_written"
        elif kind == "auto" and key in map(name_key, self.categorical):
            kind = "categories"
        return Column(sheets, name, na_values, kind)

    def _check_missing(self, column: Column) -> None:
        if self.missing == "error" and column.is_missing.any():
            problem = "the value is missing. Fill it in, or set data.missing=impute or drop."
            raise column.error(column.is_missing, problem)

    def _read_features(self, sheets: list[Sheet], names: list[str], warnings: list[str]) -> Values:
        x: Values = {}
        for name in names:
            column = self._column(sheets, name)
            if not column.declared_categorical and column.is_text:
                if self.features is None and name_key(name) == name_key(self.time_column or ""):
                    continue
                if column.holds_dates:
                    warnings.append(
                        f"Column {name} holds dates, and each is taken as a category of its own. "
                        "Leave it out with data.exclude, or confirm with data.categorical."
                    )
            self._check_missing(column)
            is_categorical = column.declared_categorical or column.is_text
            x[name] = column.categories() if is_categorical else column.numbers()
            warnings += column.warnings + (column.merge_warnings() if is_categorical else [])
        check_encoded_size(self.location, x)
        return x

    def _new_feature(
        self, sheets: list[Sheet], name: str, categorical: bool, warnings: list[str]
    ) -> np.ndarray | pd.Categorical:
        column = self._column(sheets, name, "categories" if categorical else "numbers")
        self._check_missing(column)
        warnings += column.warnings + (column.merge_warnings() if categorical else [])
        return column.categories(limited=False) if categorical else column.numbers()

    def _target(self, sheets: list[Sheet]) -> Column:
        return self._column(sheets, self.target, "numbers" if self.task == "regression" else "auto")

    def _derived(self, formula: Formula, sheets: list[Sheet]) -> derived.Derived:
        def read(name: str) -> Column:
            column = self._column(sheets, name, "numbers")
            self._check_missing(column)
            return column

        return derived.Derived(formula, read)
