"""What every data source gives, and the settings that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, FiniteFloat

from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Fraction, Name, Positive, Whole, locate
from fedsim.data.formula.syntax import Tree
from fedsim.data.formula.terms import Formula

NO_LABEL = -100  # among a row's class numbers, as in torch: a place that has none


@dataclass(frozen=True, kw_only=True)
class Source:
    """All the rows of a data set, in the user's units, before they are dealt to clients."""

    # A table of float64 columns (NaN is missing) and categorical columns of text, or a
    # finite array with a row along its first axis. Images are (rows, channels, height, width).
    # Rows of several tensors are a structured array, and rows that aren't held are LazyRows.
    x: pd.DataFrame | np.ndarray
    # float64 for regression (NaN is missing). For classification, the classes as text, in order.
    # A target of several values a row is a finite array: floats, or class numbers as integers.
    y: np.ndarray | pd.Categorical
    target: str = "y"
    # Whose row each is. The categories are text, in natural order, and all occur.
    client: pd.Categorical | None = None
    # Set when the data come with their own test rows.
    is_test: np.ndarray | None = None
    # For `split=last:COLUMN`: a number a row, larger for later rows.
    time: np.ndarray | None = None
    # Each row's number in its table, and at a site that publishes one, the part it is fixed in.
    origin: np.ndarray | None = None
    folds: np.ndarray | None = None
    # For all the table's rows and then each step of `data.where`: whether each row is still there.
    flow: dict[str, np.ndarray] = field(default_factory=dict)
    # The number of token ids, where the reader fixes it whatever the rows.
    vocabulary: int | None = None
    # What generated synthetic data.
    truth: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Whether nothing else holds x, so that a node that needs all of it may have it to change.
    disposable: bool = False

    @property
    def columns(self) -> dict[str, Any]:
        """A table's, each as an array or a Categorical. Other inputs have none."""
        return {n: self.x[n].values for n in self.x} if isinstance(self.x, pd.DataFrame) else {}

    def take(self, rows: np.ndarray, *warnings: str) -> "Source":
        """Those rows, with a warning of any client that has none left."""
        taken = {}
        for name in ("x", "y", "client", "is_test", "time", "origin", "folds"):
            if (values := getattr(self, name)) is not None:
                values = values.take(rows, axis=0)
                is_levels = isinstance(values, pd.Categorical)
                taken[name] = values.remove_unused_categories() if is_levels else values
        if self.client is not None:
            lost = self.client.categories.difference(taken["client"].categories)
            if len(lost):
                warnings += (f"No row is left of these clients: {listed(lost)}.",)
        return replace(self, **taken, warnings=[*self.warnings, *warnings])


# It gives `load()` of some settings, from rows that are held in memory.
Loader = Callable[[Any], Source]


class Scale(BaseModel, extra="forbid"):
    center: FiniteFloat
    scale: Positive


class Bounds(BaseModel, extra="forbid"):
    """Until a private run has learnt better scales, they encode a column into [−1, 1]."""

    low: FiniteFloat
    high: FiniteFloat

    @property
    def center(self) -> float:
        return (self.low + self.high) / 2

    @property
    def scale(self) -> float:
        return (self.high - self.low) / 2


Public = Scale | Bounds | list[Name]


@dataclass(kw_only=True)
class DataSettings(ABC):
    """The `data` group. The keys are explained in conf/data/_common.yaml."""

    split: Name
    split_seed: Whole
    test_fraction: Fraction
    validation_fraction: Fraction
    scale: Literal["standard", "unit_rows", "none"]
    public: dict[Name, Public]
    transform: Name | None = None

    is_published = False  # true of generated data and public benchmarks, which hold no secret
    whole = True  # false at a site, whose rows may lack a class that others have

    @abstractmethod
    def load(self) -> Source:
        """Read or generate the rows."""

    @abstractmethod
    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        """Rows to predict. `columns` says of each trained column whether it is categorical."""

    def hold(self) -> Loader:
        """Read the rows now, for all settings that agree with these in the `reading_keys`."""
        source = replace(self.load(), disposable=False)
        return lambda settings: source

    @property
    def reading_keys(self) -> set[str]:
        return {each.name for each in fields(self)} - {each.name for each in fields(DataSettings)}

    @property
    def target_name(self) -> str:
        return "y"

    def find_transform(self) -> Callable[..., Any] | None:
        if self.transform is None:
            return None
        transform = locate(self.transform, "data.transform")
        if not callable(transform) or isinstance(transform, type):
            raise InputError(
                f"data.transform={self.transform} must be a function, or an object such as "
                "torchvision's Compose([...]), that turns one row's tensor into another."
            )
        return transform

    @property
    def public_columns(self) -> dict[str, Public]:
        return self.public

    @property
    def has_bounds(self) -> bool:
        return any(isinstance(entry, Bounds) for entry in self.public.values())

    @property
    def parsed_formula(self) -> Formula | None:
        return None

    @property
    def parts(self) -> list[str]:
        """What only some strategies can fit."""
        return []

    @property
    def steps(self) -> list[Tree]:
        """The conditions that a row must meet."""
        return []

    def keeps_as_written(self, column: str) -> bool:
        return False

    @property
    def test_client(self) -> str | None:
        return self.split.removeprefix("client:") if self.split.startswith("client:") else None

    @property
    def time_column(self) -> str | None:
        return self.split.removeprefix("last:") if self.split.startswith("last:") else None
