"""The rows of a cohort's table, less what would give a small count away. Site 0 is the total."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.stats.suppression import hidden_cells

COLUMNS = ["variable", "level", "site", "count", "share", "mean", "std", "suppressed"]
OVERALL, MISSING = "(overall)", "(missing)"
MOST_SHOWN = 7  # columns of sites that fit a terminal, with the total


def sizes(sites: list[str], rows: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"variable": "(rows)", "level": "", "site": sites, "count": rows})
    return table.assign(share=np.nan, mean=np.nan, std=np.nan, suppressed=False)


def category(
    name: str, sites: list[str], levels: list[Any], counts: np.ndarray, least: int
) -> pd.DataFrame:
    """`counts` has a row for each level, and a last one for the missing cells."""
    present = counts[:, 0] > 0
    counts, levels = counts[present], np.array([*map(str, levels), MISSING])[present].tolist()
    hidden = hidden_cells(counts, least)
    visible = np.where(hidden, np.nan, counts)
    return pd.DataFrame(
        {
            "variable": name,
            "level": np.repeat(levels, len(sites)),
            "site": sites * len(levels),
            "count": visible.ravel(),
            "share": (visible / counts.sum(axis=0)).ravel(),
            "suppressed": hidden.ravel(),
        }
    )


def quantity(
    name: str, sites: list[str], counts: np.ndarray, moments: tuple[Any, ...], least: int
) -> pd.DataFrame:
    """`counts` has the known and the missing cells, and `moments` c, Σ(x − c) and Σ(x − c)²."""
    table = category(name, sites, [""], counts, least)
    known, (center, total, squares) = counts[0], moments
    with np.errstate(divide="ignore", invalid="ignore"):
        mean, spread = center + total / known, squares - total**2 / known
        std = np.sqrt(np.where(spread > 1e-13 * squares, spread, 0) / (known - 1))
    std[known < 2] = np.nan

    # The sites' means weigh into the overall one by their counts, and so would give those away.
    hidden = table["suppressed"].to_numpy()[: len(sites)].copy()
    if hidden[0] and std[0] > 0:  # all the digits of a mean of whole numbers show its divisor
        digits = 1 - int(np.ceil(np.log10(std[0])))
        mean[0], std[0] = round(mean[0], digits), round(std[0], digits)
    hidden[0] = 0 < known[1:][hidden[1:]].sum() < least
    for column, values in (("mean", mean), ("std", std)):
        table[column] = pd.Series(np.where(hidden, np.nan, values))
    return table


def shown(table: pd.DataFrame, sites: int, least: int) -> dict[str, pd.DataFrame]:
    """As in a paper, with a column for each site."""
    cells = np.reshape([_cell(row) for row in table.to_dict("records")], (-1, sites))
    wide = pd.DataFrame(cells[:, :MOST_SHOWN], columns=table["site"][: min(sites, MOST_SHOWN)])
    labels = table[["variable", "level"]][::sites].reset_index(drop=True)
    labels["variable"] = labels["variable"].mask(labels["variable"].duplicated(), "")
    title = "The cohort: count (share), or mean ± standard deviation."
    if table["suppressed"].any():
        title += f" A * hides a count under {least}, or what would give one away."
    if sites > MOST_SHOWN:
        title += f" The file has {sites - MOST_SHOWN:,} more sites."
    wide = pd.concat([labels, wide], axis=1)
    # A site may have any name, also that of another column.
    repeats = wide.columns.to_series().groupby(level=0).cumcount()
    return {title: wide.set_axis([f"{name}{' ' * n}" for name, n in repeats.items()], axis=1)}


def _cell(row: dict[Any, Any]) -> str:
    if not np.isnan(row["mean"]):
        return f"{row['mean']:.5g}" + ("" if np.isnan(row["std"]) else f" ± {row['std']:.3g}")
    if row["suppressed"]:
        return "*"
    if np.isnan(row["share"]):
        return f"{row['count']:,.0f}"
    return f"{row['count']:,.0f} ({row['share']:.1%})" if row["level"] else ""
