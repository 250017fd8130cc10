"""A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pydantic_core

FORMULA = re.compile(r"(?![+-](\d+\.?\d*)?$)[=+\-@\t\r]")
NEEDS_QUOTES = re.compile(r'[,"\n\r]')
MAY_NEED_CARE = re.compile(r'[,"\n\r=+\-@\t]')
BLOCK = 2**16  # cells that are spelled at once


def to_csv(table: pd.DataFrame) -> str:
    return "".join(in_pieces(table))


def in_pieces(table: pd.DataFrame) -> Iterator[str]:
    """A large table can be written without all of its text in memory."""
    columns = [column for _, column in table.items()]
    names = table.columns.tolist()
    usual = all(isinstance(name, str) for name in names) and all(map(_is_usual, columns))
    if usual and len(columns) > 1:  # alone, an empty cell must not make an empty line
        yield ",".join(_texts(names)) + "\n"
        yield from _blocks(columns)
        return
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(**{name: table[name].astype(object).map(_inert) for name in text})
    yield table.rename(columns=_inert).to_csv(index=False, lineterminator="\n")


def from_csv_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def _is_usual(column: pd.Series) -> bool:
    """Whether it is of a kind that we spell as pandas does, and several times as fast."""
    dtype = column.dtype
    return dtype.name.lower() in ("float64", "int64") or isinstance(dtype, pd.StringDtype)


def _blocks(columns: list[pd.Series]) -> Iterator[str]:
    arrays, step = [column.array for column in columns], max(1024, BLOCK // len(columns))
    for first in range(0, len(columns[0]), step):
        cells = [_cells(array[first : first + step]) for array in arrays]
        yield "\n".join(map(",".join, zip(*cells, strict=True))) + "\n"


def _cells(values: Any) -> list[str]:
    if isinstance(values.dtype, pd.StringDtype):
        return _texts(values.to_numpy(object, na_value="").tolist())
    missing = values.isna()
    numbers = values.to_numpy(float if values.dtype.kind == "f" else np.int64, na_value=0)
    # JSON has the same shortest digits as Python, but other ways with some exponents.
    cells = pydantic_core.to_json(numbers.tolist())[1:-1].decode().split(",")
    sizes = np.abs(numbers)
    for row in np.flatnonzero(((sizes >= 1e-9) & (sizes < 1e-4)) | ~(sizes < 1e15)).tolist():
        cells[row] = str(numbers[row].item())
    for row in np.flatnonzero(missing).tolist():
        cells[row] = ""
    return cells


def _texts(texts: list[str]) -> list[str]:
    if not MAY_NEED_CARE.search("".join(texts)):
        return texts
    return [
        '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text
        for text in map(_inert, texts)
    ]


def _inert(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and FORMULA.match(cell) else cell
