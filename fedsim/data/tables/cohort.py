"""`data.where`: which rows are in the study, and how many each step left out."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data.formula.syntax import Tree, columns_in, in_key
from fedsim.data.source import Source
from fedsim.data.tables.derived import Derived
from fedsim.data.tables.sheet import Sheet, row_counts

EVERYONE, COMPLETE = "(all rows)", "(complete rows)"  # the first step and the last
FLOW = "The rows that each step left out"


class NoCohort(InputError):
    """No row meets the conditions."""


def flow(steps: list[Tree], sheets: list[Sheet], cells: Derived) -> dict[str, np.ndarray]:
    """As in `Source.flow`."""
    left = np.ones(sum(row_counts(sheets)), bool)
    remaining = {EVERYONE: left}
    for step in steps:
        for name in columns_in(step):
            for sheet in sheets:
                sheet.require(name, "data.where; a level needs quotes, as in sex == 'f'")
        with in_key("data.where"):
            before, left = left, left & cells.holds(step)
        if not left.any():
            raise NoCohort(
                f"data.where: none of the {before.sum():,} rows that reach it has {step.spelled()}"
                ". Check the condition against `fedsim describe`."
            )
        remaining.setdefault(step.spelled(), left)
    return remaining


def kept_sheets(sheets: list[Sheet], kept: np.ndarray) -> list[Sheet]:
    """Rows keep their places in the files, for messages."""
    firsts = np.cumsum([0, *row_counts(sheets)])
    each = np.split(kept, np.searchsorted(kept, firsts[1:-1]))
    return [
        replace(sheet, cells=sheet.cells.iloc[rows - first].copy())
        for sheet, rows, first in zip(sheets, each, firsts[:-1], strict=True)
        if len(rows)
    ]


def owners(
    client: pd.Categorical | None, kept: np.ndarray, warnings: list[str]
) -> pd.Categorical | None:
    if client is None:
        return None
    left = client[kept].remove_unused_categories()
    if len(lost := client.categories.difference(left.categories)):
        warnings.append(f"data.where leaves no row of these clients: {listed(lost)}.")
    return left


def flow_table(remaining: dict[str, int], complete: int) -> pd.DataFrame:
    """For flow.csv."""
    counts = np.array([*remaining.values(), complete])
    left_out = -np.diff(counts, prepend=counts[0])
    return pd.DataFrame({"step": [*remaining, COMPLETE], "left_out": left_out, "remaining": counts})


def step_names(steps: list[Tree]) -> list[str]:
    return [EVERYONE, *dict.fromkeys(map(Tree.spelled, steps))] if steps else []


def counted(source: Source) -> dict[str, int]:
    return {step: int(left.sum()) for step, left in source.flow.items()}
