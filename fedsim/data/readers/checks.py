"""Checks of a table as a whole."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.sheet import Sheet, is_blank
from fedsim.data.readers.spelling import loose_key, name_key, spell

Values = dict[str, np.ndarray | pd.Categorical]
TOTAL = re.compile(
    r"((grand |sub-?)?total[se]?|totaal|sum|summe|(ins)?gesamt)( ?\(.*\))? ?:?", re.I
)


def refuse_overlap(roles: list[tuple[str, str]]) -> None:
    """Each role is a key and a column that it names."""
    seen: dict[str, str] = {}
    for key, name in roles:
        if earlier := seen.get(name_key(name)):
            where = f"twice in {key}" if earlier == key else f"in both {earlier} and {key}"
            raise InputError(f"Column {name} is named {where}. Remove one.")
        seen[name_key(name)] = key


def refuse_totals(sheet: Sheet, client: str | None) -> None:
    """A spreadsheet's last row may sum up the others, and would pass for a client."""
    last = len(sheet.cells) - 1
    for position, name in enumerate(sheet.names if last >= 0 else []):
        if position >= 3 and not (client and name_key(name) == name_key(client)):
            continue
        cells = sheet.cells[position]
        label = spell(cells.iloc[last])
        if TOTAL.fullmatch(label) and (cells == cells.iloc[last]).sum() == 1:
            problem = f"{label!r} looks like a summary of the rows above. Remove or rename it."
            raise sheet.error(last, name or str(position + 1), problem)


def check_encoded_size(path: Path, x: Values) -> None:
    widths = {
        name: len(values.categories) - 1 if isinstance(values, pd.Categorical) else 1
        for name, values in x.items()
    }
    if not widths:
        return
    widest, width = max(widths, key=widths.__getitem__), sum(widths.values())
    fix = f"Leave some out with data.exclude or data.features; {widest} takes the most."
    limits.check_size(path, width, "columns once encoded", limits.COLUMNS, fix)
    limits.check_size(path, width * len(x[widest]), "cells once encoded", limits.CELLS, fix)


def case_warnings(columns: Values) -> list[str]:
    warnings = []
    for name, values in columns.items():
        # Past the limit these are client ids, which machines write and case may tell apart.
        if not isinstance(values, pd.Categorical) or len(values.categories) > limits.LEVELS:
            continue
        seen: dict[str, str] = {}
        for level in values.categories:
            if (other := seen.setdefault(loose_key(level), level)) != level:
                warnings.append(
                    f"Column {name} has both {other!r} and {level!r}, which are kept apart. "
                    "If they mean the same, spell them alike."
                )
                break
    return warnings


def unnamed_warnings(sheet: Sheet) -> list[str]:
    return [
        f"Column {position + 1} of {sheet.file} has no name, and is left out. Name it to use it."
        for position, name in enumerate(sheet.names)
        if not name and not is_blank(sheet.cells[position]).all()
    ]
