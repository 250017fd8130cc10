"""Deciding whether a target is a quantity or a class."""

from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.data.readers.column import Column
from fedsim.data.readers.positive import two_classes

TaskName = Literal["auto", "regression", "classification"]
FEW_VALUES = 10


def read_target(
    column: Column,
    task: TaskName,
    positive: list[str] | None,
    whole: bool = True,
    groups: dict[str, pd.Categorical] | None = None,
) -> tuple[np.ndarray | pd.Categorical, list[str]]:
    """The target, and warnings about it. Rows that aren't the `whole` may have one class."""
    if task == "regression":
        return column.numbers(), []
    if not column.declared_categorical and not column.is_text:
        numbers = column.numbers()
        if task == "auto" and positive is None:
            values = _few_values(numbers)
            if len(values) != 2:
                return numbers, _doubts(column.name, values)
    if positive is not None:
        classes, warnings = two_classes(column, positive, whole, groups or {})
        return classes, column.merge_warnings() + warnings
    return column.categories(), column.merge_warnings()


def _few_values(numbers: np.ndarray) -> np.ndarray:
    """The distinct values, or none if there are many. The first rows usually settle that."""
    for part in (numbers[:1000], numbers):
        values = np.unique(part[~np.isnan(part)])
        if len(values) > FEW_VALUES:
            return values[:0]
    return values


def _doubts(name: str, values: np.ndarray) -> list[str]:
    if len(values) < 3 or (values % 1).any():
        return []
    return [
        f"The target {name} has only the values {listed(map(int, values), FEW_VALUES)}, and is "
        "taken as a quantity. If they are classes, set data.task=classification or "
        "data.positive=[...]; data.task=regression confirms the choice."
    ]
