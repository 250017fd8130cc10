"""Which of a table's columns are read, and as what."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.data.readers.checks import Values, check_encoded_size
from fedsim.data.readers.client_ids import client_ids
from fedsim.data.readers.column import Column, Kind, level
from fedsim.data.readers.sheet import Sheet
from fedsim.data.readers.spelling import name_key, tidy
from fedsim.data.readers.stored_order import StoredOrder
from fedsim.data.readers.table_settings import TableSettings, without


@dataclass(kw_only=True)
class TableColumns(TableSettings):
    level_order: Literal["stored", "sorted"] = "stored"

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

    def _column(
        self, sheets: list[Sheet], name: str, kind: Kind = "auto", is_settled: bool = False
    ) -> Column:
        key = name_key(name)
        na_values = next((v for n, v in self.na_values.items() if name_key(n) == key), [])
        if self.keeps_as_written(name):
            kind = "as_written"
        elif kind == "auto" and self._is_categorical(sheets, name):
            kind = "categories"
        return Column(sheets, name, na_values, kind, is_settled)

    def _is_categorical(self, sheets: list[Sheet], name: str) -> bool:
        """By a key, or by its type in a file."""
        listings = [sheet.listing(name) for sheet in sheets if self.level_order == "stored"]
        is_factor = any(listing and listing.is_declared for listing in listings)
        is_listed = bool(self._public_levels(name))
        return is_factor or is_listed or name_key(name) in map(name_key, self.categorical)

    def _stored_order(
        self, sheets: list[Sheet], name: str, column: Column | None = None
    ) -> StoredOrder | None:
        """The clients' column has no `Column`, as its cells are names."""
        if self.level_order == "sorted":
            return None
        return StoredOrder(
            sheets=sheets,
            name=name,
            spelled=tidy if column is None or column.as_written else level,
            is_labelled=column is None or column.is_labelled,
            is_target=name_key(name) == name_key(self.target),
            public=self._public_levels(name),
            whole=self.whole,
        )

    def _public_levels(self, name: str) -> list[str] | None:
        entry = next((v for n, v in self.public.items() if name_key(n) == name_key(name)), [])
        return (entry if isinstance(entry, list) else []) if self.public else None

    def _check_missing(self, column: Column) -> None:
        if self.missing == "error" and column.is_missing.any():
            problem = "the value is missing. Fill it in, or set data.missing=impute or drop."
            raise column.error(column.is_missing, problem)

    def _read_features(self, sheets: list[Sheet], names: list[str], warnings: list[str]) -> Values:
        x: Values = {}
        public = {name_key(name) for name, entry in self.public.items() if isinstance(entry, list)}
        for name in names:
            column = self._column(sheets, name, is_settled=name_key(name) in public)
            column.stored_order = self._stored_order(sheets, name, column)
            if not column.declared_categorical and column.words:
                if self.features is None and name_key(name) == name_key(self.time_column or ""):
                    continue
                if column.is_text and column.holds_dates:
                    warnings.append(
                        f"Column {name} holds dates, and each is taken as a category of its own. "
                        "Leave it out with data.exclude, or confirm with data.categorical."
                    )
            self._check_missing(column)
            is_categorical = column.declared_categorical or column.is_text
            x[name] = column.categories() if is_categorical else column.numbers()
            warnings += column.warnings + (column.merge_warnings() if is_categorical else [])
        check_encoded_size(self.location, x)
        return x | self._client_as_feature(sheets, warnings)

    def _client_as_feature(self, sheets: list[Sheet], warnings: list[str]) -> Values:
        """A formula may compare the clients, whose own numbers don't follow a stored order."""
        x, formula = Values(), self.parsed_formula
        for name in formula.plain if formula and self.client else ():
            is_client = name_key(name) == name_key(self.client or "")
            if is_client and (order := self._stored_order(sheets, name)):
                x[name], more = order.arrange(client_ids(sheets, name))
                warnings += more
        return x

    def _new_feature(
        self, sheets: list[Sheet], name: str, categorical: bool, warnings: list[str]
    ) -> np.ndarray | pd.Categorical:
        kind: Kind = "categories" if categorical else "numbers"
        column = self._column(sheets, name, kind, is_settled=categorical)
        self._check_missing(column)
        warnings += column.warnings + (column.merge_warnings() if categorical else [])
        return column.categories(limited=False) if categorical else column.numbers()

    def _target(self, sheets: list[Sheet]) -> Column:
        kind: Kind = "numbers" if self.task == "regression" else "auto"
        column = self._column(sheets, self.target, kind)
        if not self.positive:
            column.stored_order = self._stored_order(sheets, self.target, column)
        return column
