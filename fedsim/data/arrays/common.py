"""What the readers of arrays share: inputs, labels and client ids."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Count
from fedsim.data import limits
from fedsim.data.files import is_hidden
from fedsim.data.source import NO_LABEL, DataSettings
from fedsim.data.spelling import natural_categories, spell
from fedsim.data.tables.target import TaskName

# -- Targets of several values a row: outputs, labels, or a label for each token.

MANY_CLASSES = 100
QUANTITY = "If the values are quantities, set data.task=regression."


def shaped_target(y: np.ndarray, task: TaskName, name: object) -> tuple[np.ndarray, list[str]]:
    """Finite numbers as float64 outputs or int64 class numbers, and warnings about them."""
    if task == "regression":
        return y.astype(np.float64), []
    is_binary = bool(((y == 0) | (y == 1)).all())
    if task == "auto" and y.dtype.kind == "f" and not is_binary:
        return y.astype(np.float64), []

    known = y[y != NO_LABEL]
    if not known.size:
        raise InputError(f"Every label of {name} is {NO_LABEL}, which marks none. Give some.")
    wrong = (known < 0) | (known != np.floor(known)) if y.dtype.kind == "f" else known < 0
    if wrong.any():
        raise InputError(
            f"{name} has the label {known[wrong][0]}, but several labels a row must be class "
            f"numbers from 0, or {NO_LABEL} for a place without one. {QUANTITY}"
        )
    classes = int(known.max()) + 1
    limits.check_size(name, classes, "class numbers", limits.CLASS_NUMBERS, QUANTITY)
    warnings = []
    if is_binary and y.ndim == 2 and (y.sum(axis=1) == 1).all():
        warnings.append(
            f"Each row of {name} has exactly one label that is 1, yet its {y.shape[1]:,} labels "
            "are learnt apart. If they are one-hot classes, give y.argmax(1) as the target."
        )
    elif task == "auto" and classes > max(MANY_CLASSES, known.size / 5):
        warnings.append(f"The labels of {name} are taken as {classes:,} classes. {QUANTITY}")
    return y.astype(np.int64), warnings


# -- Inputs, labels and client ids.

Shape = Annotated[list[Count], Field(min_length=1)]
Place = Callable[[int], str]  # names a row in a message
Workers = Annotated[int, Field(ge=0, le=256, strict=True)]
CHANNELS = (1, 3, 4)
# Of folders, as in Train or seg_test. The first held-out one that is there has the test rows.
PART_FOLDERS = [
    rf"(.+[-_ ])?{name}([-_ ]?(set|data|images))?"
    for name in ("train(ing)?", "test(ing)?", "val(id|idation)?")
]


class ArrayReader(DataSettings):
    def __post_init__(self) -> None:
        if self.time_column is not None:
            raise InputError(
                f"data.split={self.split} needs a table with named columns. "
                "Use data.split=rows or data.split=clients."
            )


def rows_of(name: str) -> Place:
    return lambda row: f"{name}, row {row} (counting from 0)"


def check_finite(values: np.ndarray, place: Place) -> None:
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        raise InputError(
            f"{place(int(np.argmin(finite)))}: a value is missing, infinite or too large. "
            "Correct it, or remove the row."
        )


def _check_numbers(x: np.ndarray, name: str) -> None:
    if x.dtype.kind not in "fiub" or x.ndim == 0 or x.size == 0:
        raise InputError(
            f"{name} must hold rows of numbers, but has type {x.dtype} and shape {x.shape}. "
            "Save the inputs as numbers, with a row along the first axis."
        )


def as_given(x: np.ndarray, name: str, place: Place | None = None) -> np.ndarray:
    """Finite inputs with their values and shape as they are. Integers stay integers."""
    if x.dtype.names:
        for part in x.dtype.names:
            check_finite(x[part], place or rows_of(name))
        return x
    _check_numbers(x, name)
    if x.dtype in (np.float16, np.bool_):
        x = x.astype(np.float32)
    if x.dtype.kind == "f":
        check_finite(x, place or rows_of(name))
    return np.ascontiguousarray(x.reshape(len(x), 1) if x.ndim == 1 else x)


def as_inputs(x: np.ndarray, name: str, shape: list[int] | None = None) -> np.ndarray:
    """Finite floats, with images as (rows, channels, height, width). Bytes are pixels."""
    _check_numbers(x, name)
    if shape is not None and tuple(shape) != x.shape[1:]:
        if math.prod(shape) != x[0].size:
            raise InputError(
                f"data.shape={shape} has {math.prod(shape):,} values, but a row of {name} has "
                f"{x[0].size:,}. Give the shape of one row."
            )
        x = _channels_first(x).reshape(len(x), *shape)
    x = _channels_first(x.reshape(len(x), 1) if x.ndim == 1 else x)
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x, dtype=np.float32) / np.float32(255)
    is_single = x.ndim > 2 or x.dtype in (np.float16, np.float32)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, dtype=np.float32 if is_single else np.float64)
    check_finite(x, rows_of(name))
    return x


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    is_last = x.ndim == 4 and x.shape[3] in CHANNELS and x.shape[1] not in CHANNELS
    return x.transpose(0, 3, 1, 2) if is_last else x


def one_a_row(values: np.ndarray, rows: int, name: str) -> np.ndarray:
    """`values` as a finite vector of `rows` numbers or texts."""
    if values.shape not in [(rows,), (rows, 1), (1, rows)] or values.dtype.kind not in "fiubUS":
        raise InputError(
            f"{name} must have one number or text for each of {rows:,} rows, but has type "
            f"{values.dtype} and shape {values.shape}. Save it as a vector, in the rows' order."
        )
    values = values.reshape(rows)
    if values.dtype.kind == "f":
        check_finite(values, rows_of(name))
    elif values.dtype.kind in "US":
        lengths = np.char.str_len(np.char.strip(values))
        if not lengths.all():
            raise InputError(f"{rows_of(name)(int(np.argmin(lengths)))} is empty. Fill it in.")
    return values


def targets(values: np.ndarray, rows: int, name: str) -> np.ndarray:
    """As `one_a_row`, but a row may also have several numbers, in any shape."""
    if values.ndim < 2 or len(values) != rows or values.size == 0:
        return one_a_row(values, rows, name)
    if values.size == rows:
        return one_a_row(values.reshape(rows), rows, name)
    if values.dtype.kind not in "fiub":
        raise InputError(
            f"{name} has several values a row, of type {values.dtype}. Make them numbers: "
            "class numbers from 0, or quantities."
        )
    check_finite(values, rows_of(name))
    return values


def as_labels(
    y: np.ndarray, task: TaskName, name: object
) -> tuple[np.ndarray | pd.Categorical, list[str]]:
    """The target, and warnings about it."""
    if y.ndim > 1:
        return shaped_target(y, task, name)
    is_text = y.dtype.kind in "US"
    if task == "regression" and is_text:
        raise InputError(f"The labels of {name} are text, but data.task=regression. Drop it.")
    values, codes = np.unique(y, return_inverse=True)
    if task == "regression" or (task == "auto" and y.dtype.kind == "f"):
        doubtful = task == "auto" and len(values) <= MANY_CLASSES and not (values % 1).any()
        warning = (
            f"The labels of {name} are whole numbers stored as floats, and are taken as a "
            "quantity. If they are classes, set data.task=classification."
        )
        return y.astype(np.float64), [warning] if doubtful else []
    if y.dtype.kind == "i" and values[0] == NO_LABEL and (values[1:] >= 0).all():
        raise InputError(
            f"{name} has the label {NO_LABEL}, which marks a row with none. Leave those rows out."
        )
    fix = "If the labels are a quantity, set data.task=regression."
    limits.check_size(name, len(values), "classes", limits.CLASSES, fix)
    names = pd.Index([spell(value) for value in values], dtype=str)
    classes = pd.Categorical(names[codes]) if is_text else pd.Categorical.from_codes(codes, names)
    many = len(values) > MANY_CLASSES or len(values) > max(len(y) / 5, 10)
    doubtful = task == "auto" and not is_text and many
    return classes, [f"{name} has {len(values):,} classes. {fix}"] if doubtful else []


def as_clients(ids: np.ndarray) -> pd.Categorical:
    values, codes = np.unique(ids, return_inverse=True)
    return natural_categories(codes, [spell(value) for value in values])


def join_inputs(parts: list[np.ndarray], name: object) -> np.ndarray:
    shapes = list(dict.fromkeys(part.shape[1:] for part in parts))
    if len(shapes) > 1:
        raise InputError(
            f"{name} has rows of shape {shapes[0]} and of shape {shapes[1]}. Make them the same."
        )
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def part_folders(path: Path) -> tuple[list[Path], list[str]]:
    """The folders within `path` of any training rows and test rows, and a warning of the rest."""
    folders = folders_in(path)
    found = ([f for f in folders if re.fullmatch(name, f.name, re.I)] for name in PART_FOLDERS)
    train, *held_out = (min(each, key=lambda f: len(f.name), default=None) for each in found)
    if train is None:
        return [], []
    used = [train, *[folder for folder in held_out if folder][:1]]
    names, others = [f.name for f in used], [f.name for f in folders if f not in used]
    warning = f"In {path}, only {' and '.join(names)} are read, and not {listed(others)}."
    return used, [warning] if others else []


def folders_in(root: Path) -> list[Path]:
    return sorted(f for f in root.iterdir() if f.is_dir() and not is_hidden(Path(f.name)))


def mark_test(sizes: list[int]) -> np.ndarray | None:
    """For the sizes of the training part and, if there is one, of the test part."""
    return np.arange(sum(sizes)) >= sizes[0] if len(sizes) > 1 else None
