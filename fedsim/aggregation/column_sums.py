"""Column statistics as secure sums: n, Σx and Σx² in exact fractions, and each level's count."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from fedsim.aggregation import fixed_point, masks
from fedsim.base.arrays import Arrays
from fedsim.data import level_order, statistics
from fedsim.data.statistics import Description

Levels = dict[str, list[str]]  # of all the sites, by the key that `_columns` gives


def outline(description: Description) -> Description:
    """What leaves without a mask: the columns' names and shapes, and their levels and order."""
    outlined = description | {"target": _outlined(description["target"])}
    if "columns" in description:
        return outlined | {"columns": {n: _outlined(c) for n, c in description["columns"].items()}}
    return outlined | {"moments": None if description["moments"] is None else {}}


def all_levels(outlines: list[Description]) -> Levels:
    found: dict[str, set[str]] = {}
    for key, column in (pair for each in outlines for pair in _columns(each)):
        if "levels" in column:
            found.setdefault(key, set()).update(column["levels"])
    return {key: sorted(levels) for key, levels in found.items()}


def sums(description: Description, levels: Levels, secret: bytes) -> Arrays:
    totals = {}
    for key, column in _columns(statistics.without_extremes(description)):
        if "levels" in column:
            totals[key] = np.array([column["levels"].get(level, 0) for level in levels[key]], int)
            continue
        count = column["count"]
        mean, variance = (_exact(column.get(name, [0.0]), secret) for name in ("mean", "variance"))
        totals[key] = count * np.array([mean * 0 + 1, mean, variance + mean * mean])
        if "outside" in column:
            totals["outside"] = np.array(column["outside"])
    return totals


def pooled(outlines: list[Description], levels: Levels, totals: Arrays) -> Description:
    """One description of all the sites' rows."""
    by_site = [dict(_columns(each)) for each in outlines]

    def filled(key: str, column: Description) -> Description:
        if key in levels:
            counts = dict(zip(levels[key], totals[key].tolist(), strict=True))
            order = level_order.pooled([columns[key] for columns in by_site])
            return column | {"levels": counts, "order": order}
        return column | _moments(totals[key])

    first = outlines[0]
    whole = first | {"target": filled("target", first["target"])}
    if "columns" in first:
        columns = {name: filled(f"column/{name}", c) for name, c in first["columns"].items()}
        return whole | {"columns": columns}
    if first["moments"] is not None:
        whole["moments"] = filled("inputs", {"outside": totals["outside"]})
    ids: list[Any] = [each.get("ids") for each in outlines]
    return whole | {"ids": None if None in ids else max(ids)}


def has_gaps(whole: Description, rows: int) -> bool:
    """Whether any column of a table has fewer values than there are training rows."""
    columns = whole.get("columns", {}).values()
    return any((sum(c["levels"].values()) if "levels" in c else c["count"]) < rows for c in columns)


def _columns(description: Description) -> Iterator[tuple[str, Description]]:
    yield "target", description["target"]
    for name, column in description.get("columns", {}).items():
        yield f"column/{name}", column
    if description.get("moments") is not None:
        yield "inputs", description["moments"]


def _outlined(column: Description) -> Description:
    kept = {key: column[key] for key in ("shape", "order") if key in column}
    return kept | ({"levels": sorted(column["levels"])} if "levels" in column else {})


def _exact(values: list[float], secret: bytes) -> np.ndarray:
    array, width = np.array(values, float), fixed_point.WIDTHS["object"]
    if not np.all(np.abs(array) < 1e100):  # it will be found not to fit
        return np.full(len(array), Fraction(10**100))
    whole = fixed_point.blurred(array, width, masks.own_noise(secret, array))
    return np.array([Fraction(number, 2 ** (4 * width)) for number in whole])


def _moments(totals: np.ndarray) -> Description:
    counts, first, second = totals
    if totals.dtype != object:  # too large for a site to send
        return {"count": 1, "mean": [np.inf] * len(counts), "variance": [np.inf] * len(counts)}
    if not (count := int(counts[0])):
        return {"count": 0}
    mean, variance = (first / count).astype(float), (second / count - (first / count) ** 2)
    # The sites' means of a constant column differ only by the noise below their last digits.
    constant = variance.astype(float) <= np.spacing(mean) ** 2
    spread = np.where(constant, 0.0, variance.astype(float))
    return {"count": count, "mean": mean.tolist(), "variance": spread.tolist()}
