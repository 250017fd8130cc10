"""From the nodes' descriptions of their columns to the schema that all encode by."""

from collections import Counter

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data import level_order
from fedsim.data.schema import Schema
from fedsim.data.statistics import Description, outside, pool_moments


def pool(descriptions: list[Description], target: str, scale: str) -> Schema:
    if "columns" in descriptions[0]:
        features = _table_features([d["columns"] for d in descriptions], scale)
    else:
        features = _array_features(descriptions)
    schema = Schema(
        **features,
        **_target([d["target"] for d in descriptions], target, scale),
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


def _table_features(tables: list[Description], scale: str) -> Description:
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
            means += moments["mean"].tolist() if known else []
            deviations += _deviation(moments["variance"]) if known else []
        if not known:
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
    features = {"columns": {}, "shape": shape, "center": center, "scale": scale, "fill": []}
    return features | {"vocabulary": None if None in ids else max(filter(None, ids))}


def _target(parts: list[Description], name: str, scale: str) -> Description:
    classes, shares, mean, variance = None, None, 0.0, 1.0
    if any(part.get("shape") != parts[0].get("shape") for part in parts):
        raise InputError(f"{name} has another shape at some sites than at others. Make them alike.")
    several = {"target_shape": parts[0].get("shape")}
    if several["target_shape"] and "levels" not in parts[0]:
        return several | _several_outputs(pool_moments(parts), scale == "standard")
    if "levels" in parts[0]:
        counts = _pool_levels(parts)
        classes, shares = list(counts), [count / sum(counts.values()) for count in counts.values()]
        constant = max(shares) == 1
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
        **{"target_mean": 0.0, "target_center": 0.0, "target_scale": 1.0},
        **{"classes": None, "class_shares": None},
    }
