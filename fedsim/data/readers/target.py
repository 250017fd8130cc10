"""Deciding whether a target is a quantity or a class."""

from typing import Literal

import numpy as np
import pandas as pd

from fedsim.data.readers.column import Column, level
from fedsim.errors import InputError, listed

Task = Literal["auto", "regression", "classification"]
FEW_VALUES = 10


def read_target(
    column: Column, task: Task, positive: list[str] | None, whole: bool = True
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
    classes = column.categories()
    if positive is None:
        return classes, []
    return _two_classes(column.name, classes, positive, whole)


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


def _two_classes(
    name: str, classes: pd.Categorical, positive: list[str], whole: bool
) -> tuple[pd.Categorical, list[str]]:
    wanted = [level(value) for value in positive]
    is_positive = classes.categories.isin(wanted)
    absent = [value for value in wanted if value not in classes.categories]
    values = f"The values of {name} are {listed(classes.categories, most=20)}."
    if whole and (not is_positive.any() or is_positive.all()):
        share = "every" if is_positive.any() else "no"
        raise InputError(f"data.positive=[{','.join(positive)}] matches {share} row. {values}")
    codes = np.append(is_positive, -1)[classes.codes]
    warnings = [f"No row has {listed(absent)}, named in data.positive. {values}"] if absent else []
    return pd.Categorical.from_codes(codes, ["0", "1"]), warnings
