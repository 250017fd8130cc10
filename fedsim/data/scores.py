"""Scores: clients measure their own rows, and the server pools the measures."""

from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows
from fedsim.protocol.messages import Reply

# Pooled AUC comes from histograms of the log-odds. A site may make them coarse before they leave.
AUC_CELLS = 2**16
MAIN = ("mse", "accuracy", "loss")  # the first of these that a run has


def summed(rows: Arrays) -> Arrays:
    """A node's totals, from those of its clients."""
    return {name: np.array(values.sum()) for name, values in rows.items() if name != "auc"}


def totals_of(reply: Reply) -> Arrays:
    """By client; or, from secure sums, as if there were only one."""
    others = ("histograms", "coarse", "num-examples")
    return reply.rows or {n: np.array([v]) for n, v in reply.sums.items() if n not in others}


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


def ranking(log_p: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each client's exact AUC, and histograms for the pooled one: each class against the rest."""
    y, owners, clients = rows.y, rows.owners, len(rows.sizes)
    labels = [1] if log_p.shape[1] == 2 else range(log_p.shape[1])
    bins = max(256, AUC_CELLS // len(labels))
    aucs, histograms = [], []
    for label in labels:
        log_odds = log_p[:, label] - np.log(np.maximum(-np.expm1(log_p[:, label]), 1e-300))
        log_odds, positive = np.nan_to_num(log_odds), y == label
        aucs.append(_auc_by_client(log_odds, positive, owners, clients))
        cells = ((np.arctan(log_odds / 4) / np.pi + 0.5) * (bins - 1)).astype(np.int64)
        histograms.append(np.bincount(cells + bins * positive, minlength=2 * bins).reshape(2, -1))
    defined = np.isfinite(aucs).sum(0)
    return np.nansum(aucs, axis=0) / np.where(defined, defined, np.nan), np.array(histograms)


def _auc_by_client(
    score: np.ndarray, positive: np.ndarray, owners: np.ndarray, clients: int
) -> np.ndarray:
    """By Mann and Whitney's rank sum. NaN for a client with one class."""
    order = np.lexsort((score, owners))
    score, positive = score[order], positive[order]
    new_value = np.ones(len(score), bool)
    new_value[1:] = (score[1:] != score[:-1]) | (owners[1:] != owners[:-1])
    ties = np.cumsum(new_value) - 1
    sizes = np.bincount(owners, minlength=clients)
    midranks = np.flatnonzero(new_value) + (np.bincount(ties) + 1) / 2
    ranks = midranks[ties] - (np.cumsum(sizes) - sizes)[owners]
    positives = np.bincount(owners, positive, clients)
    pairs = positives * (sizes - positives)
    wins = np.bincount(owners, ranks * positive, clients) - positives * (positives + 1) / 2
    return wins / np.where(pairs, pairs, np.nan)


def pooled_auc(histograms: np.ndarray) -> float | None:
    negative, positive = histograms[:, 0].astype(float), histograms[:, 1].astype(float)
    wins = (positive * (np.cumsum(negative, axis=1) - negative / 2)).sum(1)
    pairs = negative.sum(1) * positive.sum(1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None
