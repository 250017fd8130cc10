"""Whether a column holds numbers or categories, where one site's rows can't tell.

A site with no case reads its target as a number, and one whose counts are all 0 or 1 as classes.
The server settles each such column as a reader of all the rows would.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.readers.spelling import name_key, spell, to_number
from fedsim.data.readers.table import TableReader
from fedsim.data.source import DataSettings, Source

TARGET, COLUMN = "the target", "column "  # the parts of a site's layout
NUMBERS, CATEGORIES = "numbers", "categories"


def of(values: np.ndarray | pd.Categorical) -> str:
    if values.ndim > 1:
        kind = NUMBERS if values.dtype.kind == "f" else "labels"
        return f"{kind} of shape {values.shape[1:]}"
    return CATEGORIES if isinstance(values, pd.Categorical) else NUMBERS


def open_target(source: Source, settings: DataSettings) -> pd.Categorical | None:
    """As classes, a target whose kind depends on the other sites: it has one number or two."""
    if not isinstance(settings, TableReader) or settings.task != "auto" or settings.positive:
        return None
    if name_key(settings.target) in map(name_key, [*settings.categorical, *settings.as_written]):
        return None
    if isinstance(y := source.y, pd.Categorical):
        are_numbers = all(to_number(level) is not None for level in y.categories)
        return y if are_numbers and len(y.categories) <= 2 else None
    return as_categories(y) if np.nanmin(y) == np.nanmax(y) else None


def settled(outlines: list[dict[str, Any]]) -> dict[str, str]:
    """The kind of each part that some site must read otherwise than it did."""
    layouts = [outline["layout"] for outline in outlines]
    kinds = {
        part: CATEGORIES
        for part in layouts[0]
        if part.startswith(COLUMN) and {each.get(part) for each in layouts} == {NUMBERS, CATEGORIES}
    }
    sure = {outline["layout"][TARGET] for outline in outlines if "values" not in outline}
    values = {value for outline in outlines for value in outline.get("values", ())}
    if sure <= {NUMBERS}:
        kind = CATEGORIES if len(values) == 2 and not sure else NUMBERS
        kinds |= {TARGET: kind} if any(each[TARGET] != kind for each in layouts) else {}
    return kinds


def with_target(source: Source, classes: pd.Categorical, kind: str) -> Source:
    if kind == CATEGORIES:
        return replace(source, y=classes)
    numbers = np.array([*map(to_number, classes.categories), np.nan], float)
    return replace(source, y=numbers[classes.codes])


def as_categories(numbers: np.ndarray) -> pd.Categorical:
    codes, values = pd.factorize(numbers, sort=True)
    return pd.Categorical.from_codes(codes, pd.Index([spell(v) for v in values], dtype=str))
