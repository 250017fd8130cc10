"""A table of the cohort: overall, and by site or by the groups of one column.

One round finds each column's mean c. Then each site gives its counts by level, and with n known
cells, s = Σ(x − c) and q = Σ(x − c)², it has the mean c + s/n and the variance (q − s²/n)/(n − 1).
The table hides whatever would give a small count away. In its arrays, site 0 is the total.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.console import as_read
from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.settings import Count, Name
from fedsim.data.tables.settings import NO_TARGET
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import standardised_difference
from fedsim.stats.suppression import BINS, CODES, FOLLOW_UP, hidden_cells

from .gathering import every_row

COLUMNS = ["variable", "level", "site", "count", "share", "mean", "std", "suppressed"]
QUARTILES = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
REACH = 4  # deviations to each side of the mean, in a histogram for quartiles
OVERALL, MISSING, RARE = "(overall)", "(missing)", "(rare levels)"
MOST_SHOWN = 7  # columns of sites that fit a terminal, with the total
MOST_SITES = 500  # the smallest of any more are put together
MOST_RARE = 10  # more rare levels are put together, as their names may be people's own values
MOST_CODES = 5  # a column with more different codes is a quantity
PARTS = ("no intercept", "offset", "random", "Surv", "entry", "strata", "cbind", "person")


def size_rows(sites: list[str], rows: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"variable": "(rows)", "level": "", "site": sites, "count": rows})
    return table.assign(share=np.nan, mean=np.nan, std=np.nan, suppressed=False)


def category_rows(
    name: str, sites: list[str], levels: list[Any], counts: np.ndarray, least: int
) -> pd.DataFrame:
    """`counts` has a row for each level, and a last one for the missing cells."""
    present = counts[:, 0] > 0
    counts, levels = counts[present], np.array([*map(str, levels), MISSING])[present].tolist()
    rare = (counts[:, 0] < least) & (np.array(levels) != MISSING)
    if rare.sum() > MOST_RARE:
        counts = np.vstack([counts[~rare], counts[rare].sum(axis=0)])
        levels = [*compress(levels, ~rare), RARE]
    hidden = hidden_cells(counts, least)
    visible, totals = np.where(hidden, np.nan, counts), counts.sum(axis=0)
    return pd.DataFrame(
        {
            "variable": name,
            "level": np.repeat(levels, len(sites)),
            "site": sites * len(levels),
            "count": visible.ravel(),
            "share": (visible / np.where(totals, totals, np.nan)).ravel(),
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


def with_quartiles(table: pd.DataFrame, quartiles: np.ndarray, least: int) -> pd.DataFrame:
    """Of a quantity. They are some people's own values, so they take twice as many people."""
    first = table[: len(quartiles)]
    is_shown = first["mean"].notna() & (first["count"].fillna(0) >= 2 * least - 1)
    return table.join(pd.DataFrame(quartiles, columns=[*QUARTILES])[is_shown])


def with_differences(table: pd.DataFrame, columns: int) -> pd.DataFrame:
    """The standardised difference between the groups, for each level and each quantity."""
    share, mean, std = (table[n].to_numpy().reshape(-1, columns) for n in ("share", "mean", "std"))
    is_quantity = (table["level"] == "").to_numpy().reshape(-1, columns)
    means, variances = np.where(is_quantity, [mean, std**2], [share, share * (1 - share)])[..., 1:]
    smd = standardised_difference(means.T, variances.T) if columns > 2 else np.nan * means[:, 0]
    smd[~np.isfinite(smd) | np.isnan(means).any(axis=1)] = np.nan
    return table.assign(smd=np.repeat(smd, columns))


def as_in_a_paper(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """With a column for each site or group, and a line of its own for a median."""
    lines, records, has_smd = [], table.to_dict("records"), "smd" in table
    for first in range(0, len(table), len(names)):
        cells = records[first : first + len(names)]
        smd = [f"{cells[0]['smd']:.2f}".replace("nan", "")] if has_smd else []
        lines.append([cells[0]["variable"], cells[0]["level"], *map(_cell, cells), *smd])
        if any(medians := [_median(cell) for cell in cells]):
            lines.append([cells[0]["variable"], "median", *medians, *([""] if has_smd else [])])
    columns = pd.Series(["variable", "level", *names, *(["smd"] if has_smd else [])])
    # A site may have any name, also that of another column.
    repeats = columns.groupby(columns).cumcount()
    wide = pd.DataFrame(lines, columns=columns + repeats.map(lambda count: " " * count))
    return wide.assign(variable=wide["variable"].mask(wide["variable"].duplicated(), ""))


def _median(row: dict[Any, Any]) -> str:
    low, median, high = (row[name] for name in QUARTILES)
    return "" if np.isnan(median) else f"{as_read(median)} [{as_read(low)}, {as_read(high)}]"


def _cell(row: dict[Any, Any]) -> str:
    if not np.isnan(row["mean"]):
        if not row["std"] > 0:
            return as_read(row["mean"]) + (" ± 0" if row["std"] == 0 else "")
        digits = max(2 - int(np.floor(np.log10(row["std"]))), 0)
        return f"{row['mean']:z,.{digits}f} ± {row['std']:,.{digits}f}"
    if row["suppressed"]:
        return "*"
    if np.isnan(row["share"]):
        return f"{row['count']:,.0f}"
    return f"{row['count']:,.0f} ({row['share']:.1%})" if row["level"] else ""


def _is_category(levels: list[Any] | None, center: float | None, counts: np.ndarray) -> bool:
    """A mean and a deviation would give away the counts of a few codes."""
    return center is None or bool(levels and np.count_nonzero(counts[:-1, 0]) <= MOST_CODES)


def _merged(sums: np.ndarray, places: np.ndarray) -> np.ndarray:
    merged = np.zeros((places.max() + 1, *sums.shape[1:]), sums.dtype)
    np.add.at(merged, places, sums[1:])
    return np.concatenate([sums[:1], merged])


def _read_off(histograms: np.ndarray, low: float, width: float) -> np.ndarray:
    """Their quartiles, with no digit finer than a bin. One in an end's bin may lie beyond it."""
    running = np.cumsum(histograms, axis=1)[:, None]
    wanted = running[..., -1:] * np.array([*QUARTILES.values()])[:, None]
    places = ((running < wanted).sum(axis=2) + (running <= wanted).sum(axis=2)) / 2
    values = (low + width * (places + 0.5)).round(-int(np.ceil(np.log10(width))))
    return np.where((places > 0) & (places < BINS - 1), values, np.nan)


@dataclass(kw_only=True)
class Describe(Strategy):
    min_cell: Count = 5
    by: Name | None = None

    default_rounds = 1
    needs_every_client = True
    declaration = Declaration(formula_parts=PARTS)

    def request(self, state: Arrays) -> Request:
        return Request("train", options={"numbers": json.dumps(self._numbers)})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        known, total, others = reply["totals"].T
        return state | {"means": total / np.maximum(known, 1), "coded": others == 0}

    def report(self, state: Arrays) -> Report:
        centers = dict(zip(self._numbers, state["means"].tolist(), strict=True))
        coded = dict.fromkeys(compress(self._numbers, state["coded"]), CODES.tolist())
        coded.pop(FOLLOW_UP, None)
        columns = [
            (name, levels, centers.get(name)) for name, levels in (self._columns | coded).items()
        ]
        names, sums = self._sums("tabulate", columns=json.dumps(columns))
        for name in [name for name in sums if name.startswith("missing")]:
            sums[name.replace("missing", "counts")][:, -1:] += sums.pop(name)
        counted = list(self._columns).index(self.by) if self.by else 0
        sizes = sums[f"counts{counted}"].sum(axis=1)
        names, places = self._without_small(names, sizes[1:])
        sums = {name: _merged(values, places) for name, values in sums.items()}
        quartiles = self._quartiles(columns, sums, places)

        parts = [size_rows(names, _merged(sizes, places))]
        for number, (name, levels, center) in enumerate(columns):
            if name != self.by:
                own = sums[f"counts{number}"].T, sums.get(f"moments{number}")
                parts.append(self._rows(name, levels, center, names, *own, quartiles.get(name)))
        table = pd.concat(parts, ignore_index=True).reindex(columns=[*COLUMNS, *QUARTILES])
        if self.by is not None:
            table = with_differences(table, len(names)).rename(columns={"site": "group"})
            table.insert(2, "site", OVERALL)
        elif self.federation.secure:  # the one sum is the total
            table, names = table[table["site"] == names[0]].reset_index(drop=True), names[:1]
        headings = [names[0], *(f"{self.by}={n}" if self.by else n for n in names[1:])]
        wide = as_in_a_paper(table, headings)
        beyond_the_terminal = wide.columns[2:][MOST_SHOWN : len(names)]
        return Report(
            files={"cohort.csv": table.astype({"count": "Int64"}), "table_one.csv": wide},
            shown={self._title(table, names): wide.drop(columns=beyond_the_terminal)},
        )

    def _rows(
        self,
        name: str,
        levels: list[Any] | None,
        center: float | None,
        names: list[str],
        counts: np.ndarray,
        moments: Any,
        quartiles: np.ndarray | None,
    ) -> pd.DataFrame:
        if is_withheld := np.isnan(counts).any():  # by a site; then only the total is known
            counts = np.outer(counts[:, 0], np.arange(len(names)) < 2)
        counts = np.rint(counts).astype(np.int64)
        if _is_category(levels, center, counts):
            table = category_rows(name, names, levels or [], counts, self.min_cell)
        else:
            counts = np.array([counts[:-1].sum(axis=0), counts[-1]])
            table = quantity_rows(name, names, counts, (center, *moments.T), self.min_cell)
            table = table if quartiles is None else with_quartiles(table, quartiles, self.min_cell)
        if is_withheld:
            hidden = table.index % len(names) > 0
            table[table.columns[3:]] = table[table.columns[3:]][~hidden].reindex(table.index)
            table["suppressed"] = hidden | (table["suppressed"] == 1)
        return table

    def _quartiles(self, columns: list[Any], sums: Arrays, places: np.ndarray) -> Arrays:
        """Of each quantity, with a row for the total and each site."""
        grids = []
        for number, (name, levels, center) in enumerate(columns):
            known = sums[f"counts{number}"][0, :-1].sum()
            if known and not _is_category(levels, center, sums[f"counts{number}"].T):
                std = np.sqrt(sums[f"moments{number}"][0, 1] / known) or 1e-9
                grids.append((name, center - REACH * std, 2 * REACH * std / BINS))
        if not grids:
            return {}
        if self.federation.deployed:
            counts = self._sums("histograms", grids=json.dumps(grids))[1]
            return {
                name: _read_off(_merged(counts[f"histogram{number}"], places), low, width)
                for number, (name, low, width) in enumerate(grids)
            }
        federation, found = self.federation, {}
        owners = np.repeat(np.arange(federation.population), federation.sizes["train"])
        if self.by is not None:
            owners = every_row(federation, column=self.by, apart="groups")[:, 0].astype(np.int64)
        for name, _, _ in grids:
            values, shares = pd.Series(every_row(federation, column=name)[:, 0]), QUARTILES.values()
            each = values.groupby(places[owners]).quantile([*shares]).to_numpy()
            found[name] = np.r_[values.quantile([*shares]), each].reshape(-1, 3)
        return found

    def _title(self, table: pd.DataFrame, names: list[str]) -> str:
        title = "The cohort" + (f" by {self.by}" if self.by else "")
        title += ": count (share), mean ± standard deviation, and median [quartiles]."
        if self.federation.deployed and table["median"].notna().any():
            title += " Sites send no one's value, so the quartiles are approximate."
        if table["suppressed"].any():
            title += f" A * hides a count under {self.min_cell}, or what would give one away."
        if len(names) > MOST_SHOWN:
            title += f" The file has {len(names) - MOST_SHOWN:,} more {self._kind}."
        return title

    @property
    def _kind(self) -> str:
        return "sites" if self.by is None else "groups"

    @property
    def _columns(self) -> dict[str, Any]:
        """The levels of each, or None for numbers."""
        schema = self.federation.schema
        target = {} if schema.target == NO_TARGET else {schema.target: schema.classes}
        time = {FOLLOW_UP: None} if schema.is_survival else {}
        return {**target, **time, **schema.columns}

    @property
    def _numbers(self) -> list[str]:
        return [name for name, levels in self._columns.items() if levels is None]

    def _sums(self, phase: str, **options: str) -> tuple[list[str], Arrays]:
        """The names of the sites or groups, and sums with a row for the total and each of them."""
        if self.by is None:
            answers = list(self._answers(phase, options))
            sums = {name: np.vstack([each[name] for _, each in answers]) for name in answers[0][1]}
            names = [name for names, _ in answers for name in names]
            return names, {name: np.vstack([each.sum(axis=0), each]) for name, each in sums.items()}
        whole, by_group = (
            self.federation.ask(Request(phase, options=options | {"apart": apart})).sums
            for apart in ("none", "groups")
        )
        sums = {
            name: np.vstack([whole[name], each]) for name, each in by_group.items() if np.ndim(each)
        }
        return [*(self._columns[self.by] or ()), MISSING], sums

    def _answers(self, phase: str, options: dict[str, str]) -> Iterator[tuple[list[str], Arrays]]:
        """A node that may not tell its clients apart gives one sum, and counts as one site."""
        federation = self.federation
        bounds = federation.bounds[[0, -1]] if federation.secure else federation.bounds
        for first, end in pairwise(bounds):
            names = federation.names[first:end].tolist()
            may_tell = federation.scored[first:end].all() and not federation.secure
            by_client = len(names) > 1 and may_tell
            request = Request(
                phase, options=options | {"apart": "clients" if by_client else "none"}
            )
            reply = federation.ask(request, np.arange(first, end))
            if by_client:
                yield names, reply.rows
            else:
                yield [listed(names, 3)], {k: v for k, v in reply.sums.items() if np.ndim(v)}

    def _without_small(self, names: list[str], sizes: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The table's columns, and the place of each site or group after the total's.

        The smallest are put together until they are enough, so all sizes can be shown.
        """
        order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
        count = max(np.count_nonzero(sizes[order] < self.min_cell), len(order) - MOST_SITES)
        if count:
            count = max(count, np.count_nonzero(np.cumsum(sizes[order]) < self.min_cell) + 1)
        kept, places = np.sort(order[count:]), np.zeros(len(sizes), np.int64)
        places[kept], places[order[:count]] = np.arange(len(kept)), len(kept)
        rest = [f"({count:,} smallest {self._kind})"] if count else []
        return [OVERALL, *(names[each] for each in kept), *rest], places

    def check(self) -> None:
        federation = self.federation
        federation.require_everyone()
        if not federation.schema.columns:
            raise InputError("`fedsim describe` needs a table with named columns. Use data=csv.")
        if self.by is not None and not self._columns.get(self.by):
            hint = suggest(self.by, [name for name, levels in self._columns.items() if levels])
            raise InputError(f"strategy.by: no described category is named {self.by}. {hint}")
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
