"""Scores: clients measure their own rows, and the server pools the measures."""

from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.ranking import pooled_auc
from fedsim.protocol.messages import Reply

MAIN = ("mse", "accuracy", "loss")  # the first of these that a run has
SHARES = PREDICTED, OBSERVED = "predicted_share", "observed_share"


def summed(rows: Arrays) -> Arrays:
    """A node's totals, from those of its clients."""
    return {name: np.array(values.sum()) for name, values in rows.items() if name != "auc"}


def totals_of(reply: Reply) -> Arrays:
    """By client; or, from secure sums, as if there were only one."""
    totals = {n: v for n, v in reply.sums.items() if n not in ("coarse", "num-examples")}
    return reply.rows or {n: np.array([v]) for n, v in totals.items() if not np.ndim(v)}


def means(totals: Arrays, prefix: str = "") -> dict[str, float]:
    """Over all the rows of the clients whose totals these are."""
    rows = totals["rows"].sum() if totals else 0
    names = [name for name in _names(totals) if rows and prefix + name in totals]
    return {name: float(totals[prefix + name].sum() / rows) for name in names}


def pool(reply: Reply, part: str, population: int) -> dict[str, Any]:
    """The `metrics` of summary.json for one part, from a detailed reply."""
    totals = totals_of(reply)
    metrics: dict[str, Any] = {f"{part}_rows": int(totals["rows"].sum())}
    metrics |= {f"{part}_{name}": value for name, value in means(totals).items()}
    if "histograms" in reply.sums:
        are_numbers = not np.isnan(reply["log_loss"]).any()
        metrics[f"{part}_auc"] = pooled_auc(reply["histograms"]) if are_numbers else None
    metrics |= {f"constant_{part}_{n}": v for n, v in means(totals, "constant_").items()}
    if not reply.rows:
        return metrics
    trained = reply.clients < population
    if not trained.all():
        for group, chosen in (("seen", trained), ("unseen", ~trained)):
            totals = {name: values[chosen] for name, values in reply.rows.items()}
            metrics |= {f"{group}_{part}_{name}": value for name, value in means(totals).items()}
    main = next(name for name in MAIN if name in reply.rows)
    metrics[f"{part}_{main}_spread"] = _spread(reply[main] / reply["rows"], main != "accuracy")
    return metrics


def by_client(reply: Reply, part: str) -> Arrays:
    """Columns of clients.csv, from a detailed reply."""
    columns = {f"{part}_{n}": reply[n] / reply["rows"] for n in _names(reply.rows)}
    if "auc" in reply.rows:
        columns[f"{part}_auc"] = reply["auc"]
    constants = [name for name in _names(reply.rows) if f"constant_{name}" in reply.rows]
    return columns | {
        f"constant_{part}_{n}": reply[f"constant_{n}"] / reply["rows"] for n in constants
    }


def _names(totals: Arrays) -> list[str]:
    """Of the scores that are means over rows."""
    return [n for n in totals if n not in ("rows", "auc") and not n.startswith("constant_")]


def _spread(values: np.ndarray, lower_is_better: bool) -> dict[str, float]:
    worst_first = np.sort(values)[:: -1 if lower_is_better else 1]
    return {
        "mean": float(values.mean()),
        "std": float(values.std()),
        "min": float(values.min()),
        "median": float(np.median(values)),
        "max": float(values.max()),
        "worst_decile": float(worst_first[: -(-len(values) // 10)].mean()),
    }


def chance_scores(chances: np.ndarray, y: np.ndarray) -> Arrays:
    """For each row: Brier's score, and of two classes the second's chance and whether it came."""
    errors = chances.copy()
    errors[np.arange(len(y)), y] -= 1
    if chances.shape[1] > 2:
        return {"brier": np.square(errors).sum(axis=1)}
    return {"brier": errors[:, 1] ** 2, PREDICTED: chances[:, 1], OBSERVED: y.astype(float)}
