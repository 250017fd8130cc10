"""Column statistics: how a node describes its rows, and how the server pools that to a schema."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import threads
from fedsim.data.rows import CACHED, CHUNK, Rows
from fedsim.data.schema import Schema, shape_of
from fedsim.data.source import NO_LABEL, DataSettings
from fedsim.data.tables import level_order

# -- At a node.

Description = dict[str, Any]

NARROW = 64  # columns


def describe(parts: dict[str, Rows], settings: DataSettings) -> Description:
    """What a node tells the server. It can be written as JSON."""
    rows = parts["train"]
    described = {"target": _describe_target(parts)}
    if isinstance(rows.x, pd.DataFrame):
        columns = threads.each(_describe_column, [rows.x[n].values for n in rows.x], len(rows.x))
        return described | {"columns": dict(zip(rows.x, columns, strict=True))}
    moments = _moments(rows.x) if settings.scale == "standard" else None
    vocabulary = rows.vocabulary or _count_ids([each.x for each in parts.values()])
    return described | shape_of(rows.x) | {"moments": moments, "ids": vocabulary}


def without_extremes(description: Description) -> Description:
    """As a site with `min_cell` tells it: with no least or greatest value."""
    told = description | {"target": _without_range(description["target"])}
    if "columns" in told:
        return told | {"columns": {n: _without_range(c) for n, c in told["columns"].items()}}
    if (moments := told["moments"]) is not None:
        told["moments"] = _without_range(moments) | {"outside": outside(moments)}
    return told


def _describe_target(parts: dict[str, Rows]) -> Description:
    y = parts["train"].y
    if y.ndim == 1:
        return _describe_column(y, is_target=True)
    if y.dtype.kind == "f":
        return _moments(y.reshape(len(y), np.prod(y.shape[1:]))) | {"shape": list(y.shape[1:])}
    classes = 1 + max(int(each.y.max(initial=0)) for each in parts.values())
    counts = np.bincount(y[y != NO_LABEL], minlength=classes).tolist()
    return {"levels": {str(n): count for n, count in enumerate(counts)}, "shape": list(y.shape[1:])}


def _count_ids(arrays: list[np.ndarray]) -> int | None:
    """One more than the largest value, if all are whole numbers from 0."""
    if arrays[0].dtype.names:
        return None
    step = max(1, 2**16 // int(np.prod(arrays[0].shape[1:])))  # other data show at once
    largest = 0
    for x in arrays:
        for block in (np.asarray(x[first : first + step]) for first in range(0, len(x), step)):
            if block.min() < 0 or (x.dtype.kind == "f" and (block % 1).any()):
                return None
            largest = max(largest, int(block.max()))
    return 1 + largest


def _describe_column(values: np.ndarray | pd.Categorical, is_target: bool = False) -> Description:
    if isinstance(values, pd.Categorical):
        counts = {level: int(count) for level, count in values.value_counts().items()}
        # A site names all its classes, but of other columns only the levels that train.
        named = {level for level, count in counts.items() if count or is_target}
        order = level_order.order_of(values)
        places = {level: order[level] for level in sorted(named & order.keys())}
        return {"levels": counts} | ({"order": places} if places else {})
    missing = np.isnan(values)
    return _moments((values[~missing] if missing.any() else values)[:, None])


def _moments(x: np.ndarray) -> Description:
    """Count, mean, variance and range for each column, or for each channel of an image."""
    axes, width = (0, *range(2, x.ndim)), int(np.prod(x.shape[1:]))
    step = max(1, CHUNK // width)
    order: Literal["K", "F"] = "K"
    if len(x) >= threads.MANY_ROWS and x.ndim == 2 and width <= NARROW:
        step, order = CACHED // width, "F"  # NumPy is slow to add up short rows

    def of(rows: slice) -> Description:
        block = np.asarray(x[rows], float, order)
        return {
            "count": block.size // block.shape[1],
            "mean": block.mean(axes),
            "variance": block.var(axes),
            "low": block.min(axes),
            "high": block.max(axes),
        }

    # A table's columns are already shared out.
    shared_rows = len(x) if width > 1 else 0
    pooled = pool_moments(threads.each(of, threads.blocks(len(x), step), shared_rows))
    return {name: np.asarray(value).tolist() for name, value in pooled.items()}


def pool_moments(parts: list[Description]) -> Description:
    parts = [part for part in parts if part["count"]]
    if not parts:
        return {"count": 0}
    count, mean, variance = (
        np.array([part[name] for part in parts]) for name in ("count", "mean", "variance")
    )
    shares, ends = count / count.sum(), {}
    if all("low" in part for part in parts):
        low, high = (np.array([part[name] for part in parts]) for name in ("low", "high"))
        ends = {"low": low.min(0), "high": high.max(0)}
        constant, value = ends["low"] == ends["high"], ends["low"]
    else:
        constant, value = ((variance == 0) & (mean == mean[0])).all(0), mean[0]
    # A constant column must encode to exactly zero, whatever the rounding of its mean.
    overall = np.where(constant, value, shares @ mean)
    spread = np.where(constant, 0.0, shares @ (variance + (mean - overall) ** 2))
    return {"count": count.sum(), "mean": overall, "variance": spread} | ends


def _without_range(column: Description) -> Description:
    return {name: value for name, value in column.items() if name not in ("low", "high")}


def outside(moments: Description) -> int:
    """How many of the nodes described have a value outside [0, 1]."""
    if "low" not in moments:
        return moments.get("outside", 0)
    return int(min(moments["low"]) < 0 or max(moments["high"]) > 1)


# -- On the server.


def pool_schema(
    descriptions: list[Description],
    target: str,
    scale: str,
    is_event: bool = False,
    allows_empty: bool = False,
) -> Schema:
    if "columns" in descriptions[0]:
        features = _table_features([d["columns"] for d in descriptions], scale, allows_empty)
    else:
        features = _array_features(descriptions)
    schema = Schema(
        **features,
        **_target([d["target"] for d in descriptions], target, scale, is_event),
        target=target,
        unit_rows=scale == "unit_rows",
    )
    if schema.columns:
        name, count = Counter(["intercept", *schema.terms]).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"Two coefficients would be named {name}. Rename or exclude that column."
            )
    return schema


def _pool_levels(parts: list[Description]) -> dict[str, int]:
    """Counts by level, in the order that the files store, or else by name."""
    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part["levels"])
    levels = level_order.in_order(counts, level_order.pooled(parts))
    return {level: counts[level] for level in levels}


def _deviation(variance: np.ndarray) -> list[float]:
    if not np.isfinite(variance).all():
        raise InputError("The data hold numbers too large to square. Rescale them.")
    return np.where(variance > 0, np.sqrt(variance), 1.0).tolist()


def _table_features(tables: list[Description], scale: str, allows_empty: bool) -> Description:
    columns: dict[str, list[str] | None] = {}
    means: list[float] = []
    deviations: list[float] = []
    for name in tables[0]:
        parts = [table[name] for table in tables]
        if "levels" in parts[0]:
            counts = {level: count for level, count in _pool_levels(parts).items() if count}
            columns[name], known = list(counts), sum(counts.values())
            shares = [count / known for count in counts.values()][1:]
            means += shares
            deviations += [1.0] * len(shares)  # scaled, a rare level would be a huge input
        else:
            moments = pool_moments(parts)
            columns[name], known = None, moments["count"]
            means += moments["mean"].tolist() if known else [0.0]
            deviations += _deviation(moments["variance"]) if known else [1.0]
        if not (known or allows_empty):
            raise InputError(f"{name} has no value in any training row. Add it to data.exclude.")
    standard = scale == "standard"
    return {
        "columns": columns,
        "shape": [len(means)],
        "center": means if standard else [0.0],
        "scale": deviations if standard else [1.0],
        "fill": means,
    }


def _array_features(descriptions: list[Description]) -> Description:
    shape, center, scale = descriptions[0]["shape"], [0.0], [1.0]
    if descriptions[0]["moments"] is not None:
        moments = pool_moments([d["moments"] for d in descriptions])
        mean, variance = moments["mean"], moments["variance"]
        if len(shape) == 1 and not any(outside(d["moments"]) for d in descriptions):
            # Flat pixels share one scale, or the few that are rarely lit would be blown up.
            mean, variance = mean.mean(keepdims=True), variance.mean(keepdims=True) + mean.var()
        center, scale = mean.tolist(), _deviation(variance)
    ids = [d.get("ids") for d in descriptions]
    return {
        "columns": {},
        "shape": shape,
        "center": center,
        "scale": scale,
        "fill": [],
        "parts": descriptions[0].get("parts"),
        "vocabulary": None if None in ids else max(filter(None, ids)),
    }


def _target(parts: list[Description], name: str, scale: str, is_event: bool) -> Description:
    classes, shares, mean, variance = None, None, 0.0, 1.0
    if any(part.get("shape") != parts[0].get("shape") for part in parts):
        raise InputError(f"{name} has another shape at some sites than at others. Make them alike.")
    several = {"target_shape": parts[0].get("shape")}
    if several["target_shape"] and "levels" not in parts[0]:
        return several | _several_outputs(pool_moments(parts), scale == "standard")
    if "levels" in parts[0]:
        counts = _pool_levels(parts)
        classes, shares = list(counts), [count / sum(counts.values()) for count in counts.values()]
        constant = shares[0] == 1 if is_event else max(shares) == 1  # nobody need be censored
    else:
        moments = pool_moments(parts)
        mean, variance = moments["mean"].item(), moments["variance"].item()
        constant = variance == 0 and scale != "none"  # unscaled, it can be a goal to reach
    if constant:
        raise InputError(
            f"{name} has the same value in every training row, so there is nothing to learn. "
            "Check data.target and data.positive."
        )
    standard = scale == "standard"
    return several | {
        "classes": classes,
        "class_shares": shares,
        "target_mean": mean,
        "target_variance": variance,
        "target_center": mean if standard else 0.0,
        "target_scale": _deviation(np.array([variance]))[0] if standard else 1.0,
    }


def _several_outputs(moments: Description, standard: bool) -> Description:
    mean, variance = moments["mean"], moments["variance"]
    centers = mean if standard else np.zeros_like(mean)
    scales = np.array(_deviation(variance)) if standard else np.ones_like(mean)
    return {
        "output_means": mean.tolist(),
        "output_centers": centers.tolist(),
        "output_scales": scales.tolist(),
        # The rest describe the encoded outputs as a whole.
        "target_variance": float(np.mean((variance + (mean - centers) ** 2) / scales**2)),
        "target_mean": 0.0,
        "target_center": 0.0,
        "target_scale": 1.0,
        "classes": None,
        "class_shares": None,
    }
