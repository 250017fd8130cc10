"""Saying whose rows were left out for a missing cell, and whose are left."""

import pandas as pd

from fedsim.base.errors import InputError, listed

COLUMN = "(rows left out)"  # among the counts of missing cells
MOST_NAMED = 10


class NoRowsLeft(InputError):
    """Every row has a missing cell."""


def by_owner(lost: pd.Series, kept: pd.Series) -> str:
    """Those that lost most come first. Both count rows by name."""
    most = lost[lost > 0].nlargest(MOST_NAMED)
    counts = [f"{n:,} of {n + kept.get(name, 0):,} at {name}" for name, n in most.items()]
    more = (lost > 0).sum() - len(most)
    return listed(counts, MOST_NAMED) + (f" and {more:,} more in missing.csv" if more else "")


def main_owner(kept: pd.Series) -> str:
    """A sentence, if most of the rows that are left are one site's."""
    if len(kept) < 2 or kept.max() <= (kept.sum() / 2 if len(kept) > 2 else kept.sum() * 0.8):
        return ""
    return f" {kept.max():,} of the {kept.sum():,} rows used are from {kept.idxmax()}."
