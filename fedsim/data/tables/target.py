"""Deciding whether a target is a quantity or a class."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import loose_key, name_key
from fedsim.data.tables.column import Column

# -- Making two classes by `data.positive`, where a label spelled otherwise would pass for class 0.


def two_classes(
    column: Column, positive: list[str], whole: bool, groups: dict[str, pd.Categorical]
) -> tuple[pd.Categorical, list[str]]:
    """`groups` are ways to divide the rows by who wrote them, such as by file and by client."""
    classes = column.categories()
    levels = classes.categories
    wanted = [level for value in positive for level in column.levels_for(value)]
    is_positive = levels.isin(wanted)
    warnings = []
    if not column.as_written:
        alike = levels.map(name_key).isin([name_key(value) for value in wanted])
        others = listed(map(repr, levels[alike & ~is_positive]))
        if others and whole and alike.all() and is_positive.any():  # as with AA, Aa and aa
            warnings.append(f"In {column.name}, {others} differ only in case, but are class 0.")
        elif others:
            is_positive = alike
            warnings.append(
                f"In {column.name}, class 1 also takes {others}, as data.positive matches whatever "
                f"the case and spacing. data.as_written=[{column.name}] would tell them apart."
            )

    otherwise = column.coded_otherwise(positive, classes)
    is_every = is_positive.all() and not otherwise.any()
    values = f"The values of {column.name} are {listed(levels, most=20)}."
    if whole and (not is_positive.any() or is_every):
        share = "every" if is_positive.any() else "no"
        raise InputError(f"data.positive=[{','.join(positive)}] matches {share} row. {values}")
    found = set(levels[is_positive].map(name_key))
    absent = [v for v in positive if found.isdisjoint(map(name_key, column.levels_for(v)))]
    if absent:
        warnings.append(f"No row has {listed(absent)}, named in data.positive. {values}")
    if not column.as_written:
        warnings += _near_misses(column, wanted, list(levels[~is_positive]))
        for kind, owners in groups.items():
            if strangers := _strangers(column.name, classes, is_positive, kind, owners):
                warnings.append(strangers)
                break
    codes = np.append(is_positive, -1)[classes.codes]
    codes[otherwise] = 0
    return pd.Categorical.from_codes(codes, ["0", "1"]), warnings


def _fix(name: str) -> str:
    return (
        "If that is wrong, correct the file or add to data.positive; "
        f"data.as_written=[{name}] confirms it."
    )


def _near_misses(column: Column, wanted: list[str], rest: list[str]) -> Iterator[str]:
    for word in (word for word in rest if word in column.words):
        for value in wanted:
            problem = f"looks like {value!r} of data.positive, but would be class 0."
            short, long = sorted([loose_key(word), loose_key(value)], key=len)
            if short == long and name_key(word) != name_key(value):
                raise column.error_at_word(word, f"{problem} {_fix(column.name)}")
            # Such as Y for yes. A lone other value is the other class, whatever it looks like.
            is_short_form = short.isalpha() and len(short) <= 3 and long.startswith(short)
            if is_short_form and short != long and len(rest) > 1:
                yield (
                    f"In {column.name}, {word!r} is class 0, though it looks like {value!r} of "
                    f"data.positive. {_fix(column.name)}"
                )


def _strangers(
    name: str, classes: pd.Categorical, is_positive: np.ndarray, kind: str, owners: pd.Categorical
) -> str | None:
    """A warning of owners with no row of class 1, but with values that the others lack."""
    known = classes.codes >= 0
    codes, owner = classes.codes[known], owners.codes[known]
    count = len(owners.categories)
    is_usual = np.bincount(owner[is_positive[codes]], minlength=count) > 0
    if is_usual.all() or not is_usual.any():
        return None
    is_shared = np.bincount(codes[is_usual[owner]], minlength=len(is_positive)) > 0
    strange = ~is_shared[codes]
    if not strange.any():
        return None
    return (
        f"No row of {kind} {listed(owners.categories[np.unique(owner[strange])])} matches "
        f"data.positive, and these values of {name} occur only there and are class 0: "
        f"{listed(map(repr, classes.categories[np.unique(codes[strange])]))}. {_fix(name)}"
    )


# -- Quantity or class.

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
