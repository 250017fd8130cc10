"""A formula's encoded columns. Each is a product of numbers and of levels' indicators."""

import itertools
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.formula.syntax import refusal

Product = list[list[Any]]  # each factor is [column, level], with None as a number's level

MOST_COLUMNS = 4_000
# Columns of the rows that are no inputs. No statistic of them is ever taken.
EXTRA = {name: f"({name})" for name in ("offset", "time", "entry", "trials", "weight", "person")}
BALANCED = "(balance) "  # begins one that inverse-probability weights are to balance


@dataclass(frozen=True)
class Design:
    """Plain values, as the schema stores them."""

    products: list[Product]
    has_intercept: bool
    extra: list[str]
    random: list[str] | None  # the names of the bar's columns
    random_only: int = 0  # so many of the last products have no fixed effect
    strata: list[str] = field(default_factory=list)  # columns that divide a client's risk sets

    @property
    def terms(self) -> list[str]:
        return list(map(term_name, self.products))

    def encode(self, table: pd.DataFrame, levels: dict[str, Any], fill: list[float]) -> np.ndarray:
        """Unscaled. Where a factor is missing or of an unknown level, the product gets `fill`."""
        check_size(len(self.products), len(table))
        values = {
            name: table[name].to_numpy() if known is None else _codes(table[name].values, known)
            for name, known in levels.items()
        }
        x = np.empty((len(table), len(self.products)), order="F")
        for column, product, mean in zip(x.T, self.products, fill, strict=True):
            column[:] = prod(
                values[name] if level is None else _is(values[name], levels[name].index(level))
                for name, level in product
            )
            column[np.isnan(column)] = mean
        return np.ascontiguousarray(x)


def is_extra(column: str) -> bool:
    return column in EXTRA.values() or column.startswith(BALANCED)


def is_measured(column: str) -> bool:
    """Whether it is one whose values may be checked for codes, ids and odd scales."""
    return column in (EXTRA["offset"], EXTRA["time"]) or not is_extra(column)


def cell_numbers(table: pd.DataFrame, levels: dict[str, Any]) -> np.ndarray:
    """Each row's place in `itertools.product` of those columns' levels. NaN is none of them."""
    cells = np.zeros(len(table))
    for name, known in levels.items():
        cells = cells * len(known) + _codes(table[name].values, known)
    return cells


def cell_names(levels: dict[str, Any]) -> list[str]:
    each = ([f"{name}={level}" for level in known] for name, known in levels.items())
    return [", ".join(cell) for cell in itertools.product(*each)]


def term_name(product: Product) -> str:
    return ":".join(name if level is None else f"{name}={level}" for name, level in product)


def check_size(columns: int, rows: int = 1) -> None:
    if columns > MOST_COLUMNS or columns * rows > limits.CELLS:
        raise refusal(
            f"it makes {columns:,} columns, and the limits are {MOST_COLUMNS:,} columns and "
            f"{limits.CELLS:,} cells. Use fewer interactions, or factors with fewer levels."
        )


def _codes(values: pd.Categorical, levels: list[str]) -> np.ndarray:
    codes = values.set_categories(levels).codes
    return np.where(codes < 0, np.nan, codes)


def _is(codes: np.ndarray, code: int) -> np.ndarray:
    return np.where(np.isnan(codes), np.nan, codes == code)
