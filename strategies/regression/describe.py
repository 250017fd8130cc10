"""A table of the cohort, overall and by site.

One round finds each column's mean c. Then each site gives its counts by level, and with n known
cells, s = Σ(x − c) and q = Σ(x − c)², it has the mean c + s/n and the variance (q − s²/n)/(n − 1).
The table hides whatever would give a small count away. In its arrays, site 0 is the total.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Count
from fedsim.data.tables.settings import NO_TARGET
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.suppression import CODES, hidden_cells

COLUMNS = ["variable", "level", "site", "count", "share", "mean", "std", "suppressed"]
OVERALL, MISSING = "(overall)", "(missing)"
MOST_SHOWN = 7  # columns of sites that fit a terminal, with the total
MOST_SITES = 500  # the smallest of any more are put together
MOST_CODES = 5  # a column with more different codes is a quantity


def size_rows(sites: list[str], rows: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"variable": "(rows)", "level": "", "site": sites, "count": rows})
    return table.assign(share=np.nan, mean=np.nan, std=np.nan, suppressed=False)


def category_rows(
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


def quantity_rows(
    name: str, sites: list[str], counts: np.ndarray, moments: tuple[Any, ...], least: int
) -> pd.DataFrame:
    """`counts` has the known and the missing cells, and `moments` c, Σ(x − c) and Σ(x − c)²."""
    table = category_rows(name, sites, [""], counts, least)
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


def shown_cohort(table: pd.DataFrame, sites: int, least: int) -> dict[str, pd.DataFrame]:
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


@dataclass(kw_only=True)
class Describe(Strategy):
    min_cell: Count = 5

    default_rounds = 1
    needs_every_client = True
    declaration = Declaration(formula_parts=("no intercept", "offset", "random", "Surv", "strata"))

    def request(self, state: Arrays) -> Request:
        return Request("train", options={"numbers": json.dumps(self._numbers)})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        known, total, others = reply["totals"].T
        return state | {"means": total / np.maximum(known, 1), "coded": others == 0}

    def report(self, state: Arrays) -> Report:
        centers = dict(zip(self._numbers, state["means"].tolist(), strict=True))
        coded = {name: CODES.tolist() for name in np.array(self._numbers)[state["coded"]]}
        columns = [(name, coded.get(name, v), centers.get(name)) for name, v in self._columns]
        sites, sums = self._by_site(json.dumps(columns))
        sites, sums = self._without_small_sites(sites, sums)
        sums = {name: np.vstack([values.sum(axis=0), values]) for name, values in sums.items()}

        sites = [OVERALL, *sites]
        parts = [size_rows(sites, sums["counts0"].sum(axis=1))]
        for number, (name, levels, center) in enumerate(columns):
            counts = sums[f"counts{number}"].T
            # A mean and a deviation would give away the counts of a few codes.
            if levels and (center is None or counts[:-1].any(axis=1).sum() <= MOST_CODES):
                parts.append(category_rows(name, sites, levels, counts, self.min_cell))
            else:
                counts = np.array([counts[:-1].sum(axis=0), counts[-1]])
                moments = center, *sums[f"moments{number}"].T
                parts.append(quantity_rows(name, sites, counts, moments, self.min_cell))
        table = pd.concat(parts, ignore_index=True)[COLUMNS]
        if self.federation.secure:  # the one sum is the total
            table, sites = table[table["site"] == sites[0]].reset_index(drop=True), sites[:1]
        return Report(
            files={"cohort.csv": table.astype({"count": "Int64"})},
            shown=shown_cohort(table, len(sites), self.min_cell),
        )

    @property
    def _columns(self) -> list[tuple[str, list[str] | None]]:
        schema = self.federation.schema
        target = {} if schema.target == NO_TARGET else {schema.target: schema.classes}
        return list((target | schema.columns).items())

    @property
    def _numbers(self) -> list[str]:
        return [name for name, levels in self._columns if levels is None]

    def _by_site(self, columns: str) -> tuple[list[str], Arrays]:
        answers = list(self._answers(columns))
        sums = {name: np.vstack([each[name] for _, each in answers]) for name in answers[0][1]}
        for name in [name for name in sums if name.startswith("missing")]:
            sums[name.replace("missing", "counts")][:, -1:] += sums.pop(name)
        return [name for names, _ in answers for name in names], sums

    def _answers(self, columns: str) -> Iterator[tuple[list[str], Arrays]]:
        """A node that may not tell its clients apart gives one sum, and counts as one site."""
        federation = self.federation
        for first, end in pairwise(
            federation.bounds[[0, -1]] if federation.secure else federation.bounds
        ):
            names = federation.names[first:end].tolist()
            apart = federation.scored[first:end].all() and not federation.secure
            by_client = len(names) > 1 and bool(apart)
            request = Request("tabulate", options={"columns": columns, "by_client": by_client})
            reply = federation.ask(request, np.arange(first, end))
            if by_client:
                yield names, reply.rows
            else:
                yield [listed(names, 3)], {k: v for k, v in reply.sums.items() if np.ndim(v)}

    def _without_small_sites(self, sites: list[str], sums: Arrays) -> tuple[list[str], Arrays]:
        """The smallest are put together until they are enough, so all sizes can be shown."""
        sizes = sums["counts0"].sum(axis=1)
        order = np.argsort(sizes, kind="stable")
        count = max(np.count_nonzero(sizes < self.min_cell), len(sites) - MOST_SITES)
        if not count:
            return sites, sums
        count = max(count, np.count_nonzero(np.cumsum(sizes[order]) < self.min_cell) + 1)
        small, kept = order[:count], np.sort(order[count:])
        return [*(sites[site] for site in kept), f"({count:,} smallest sites)"], {
            name: np.vstack([values[kept], values[small].sum(axis=0)])
            for name, values in sums.items()
        }

    def check(self) -> None:
        federation = self.federation
        federation.require_everyone()
        if not federation.schema.columns:
            raise InputError("`fedsim describe` needs a table with named columns. Use data=csv.")
        if federation.sizes["test"].any() or federation.sizes["validation"].any():
            raise InputError(
                "`fedsim describe` takes all rows, so none can be held out. Leave out "
                "data.test_fraction, data.validation_fraction and data.test_path."
            )
        if federation.rows < self.min_cell:
            raise InputError(
                f"There are fewer rows than strategy.min_cell={self.min_cell}, so nothing could "
                "be shown. Lower it."
            )
