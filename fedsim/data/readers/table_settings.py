"""A table's keys, and the checks that need no file."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
from pydantic import BeforeValidator, Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Name, Names
from fedsim.data.formula.terms import Formula, parse
from fedsim.data.formula.variables import CONDITION_LEVELS
from fedsim.data.readers import derived
from fedsim.data.readers.checks import refuse_overlap
from fedsim.data.readers.files import is_many
from fedsim.data.readers.frame import FRAME
from fedsim.data.readers.spelling import name_key
from fedsim.data.readers.target import TaskName
from fedsim.data.source import DataSettings, Public, Scale

NO_TARGET = "(none)"  # as data.target, where a table is only described
# These are hard to type in a shell and in an override, so they have names too.
SIGNS = {"comma": ",", "point": ".", "semicolon": ";", "pipe": "|", "space": " ", "tab": "\t"}
SIGNS |= {"whitespace": " ", r"\t": "\t"}
ByName = BeforeValidator(lambda value: SIGNS.get(str(value), value))
Delimiter = Annotated[str, Field(pattern=r"^[\t !#-~]$"), ByName]
Mark = Annotated[Literal[".", ","], ByName]


@dataclass(kw_only=True)
class TableSettings(DataSettings):
    """The keys are explained in conf/data/csv.yaml."""

    client: Name | None
    target: Name
    formula: str | None = None
    features: Names | None
    exclude: Names
    categorical: Names
    as_written: Names = field(default_factory=list)
    columns: Names | None
    task: TaskName
    positive: Names | None
    na_values: dict[Name, Names]
    missing: Literal["impute", "drop", "error"]
    test_path: Path | None
    delimiter: Delimiter | None
    decimal: Mark | None
    thousands: Mark | None
    encoding: Name | None
    header_line: Count | None
    sheet: Name | None
    date_format: str | None
    # The training rows, where `fedsim.run` was given them in place of a file.
    frame: pd.DataFrame | None = field(init=False, default=None, repr=False, compare=False)

    @property
    @abstractmethod
    def location(self) -> Path:
        """A file, a folder or a glob."""

    @property
    def _has_many_files(self) -> bool:
        return self.location != Path(FRAME) and is_many(self.location)

    @property
    def target_name(self) -> str:
        return self.target if self.formula is None else parse(self.formula).response.name

    @property
    def parsed_formula(self) -> Formula | None:
        return None if self.formula is None else parse(self.formula)

    @property
    def public_columns(self) -> dict[str, Public]:
        """With the levels that the settings fix."""
        formula = self.parsed_formula
        variables = [formula.response, *formula.variables] if formula else []
        known: dict[str, Public] = {
            each.name: [*CONDITION_LEVELS] for each in variables if each.kind == "condition"
        }
        known |= {NO_TARGET: Scale(center=0, scale=1)} if self.target == NO_TARGET else {}
        return known | self.public | ({self.target_name: ["0", "1"]} if self.positive else {})

    def keeps_as_written(self, column: str) -> bool:
        return name_key(column) in map(name_key, self.as_written)

    def __post_init__(self) -> None:
        if formula := self.parsed_formula:
            self._adopt(formula)
        roles = [("data.target", self.target)]
        roles += [("data.client", self.client)] if self.client else []
        refuse_overlap(roles + [("data.features", name) for name in self.features or []])
        refuse_overlap(roles + [("data.exclude", name) for name in dict.fromkeys(self.exclude)])
        refuse_overlap(roles[1:] + [("data.na_values", name) for name in self.na_values])
        refuse_overlap([("data.columns", name) for name in self.columns or []])
        if self.columns is not None and not any(self.columns):
            raise InputError("data.columns is empty. Name every column, or set it to null.")
        if self.task == "regression" and self.positive is not None:
            raise InputError("data.positive makes classes, but data.task=regression. Drop one.")
        if self.task == "regression" and self.keeps_as_written(self.target):
            raise InputError("data.as_written makes classes, but data.task=regression. Drop one.")
        if self.decimal and self.decimal == self.thousands:
            raise InputError("data.decimal and data.thousands are the same mark. Change one.")

    def _adopt(self, formula: Formula) -> None:
        derived.check_roles(formula, self.target, self.client, self.features, self.exclude)
        self.features = without(formula.columns, [self.client or ""])
        factors = [each.name for each in formula.variables if each.kind == "factor"]
        self.categorical = list(dict.fromkeys([*self.categorical, *factors]))
        if formula.time or formula.response.kind in ("factor", "condition"):
            if self.task == "regression":
                raise InputError("data.formula's target has classes. Drop data.task=regression.")
            self.task = "classification"


def without(names: list[str], left_out: list[str]) -> list[str]:
    keys = {name_key(name) for name in left_out}
    return [name for name in names if name_key(name) not in keys]
