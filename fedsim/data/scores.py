"""Scores: clients measure their own rows, and the server pools the measures."""

from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.schema import Schema
from fedsim.protocol.messages import Reply

# Pooled AUC comes from histograms of the log-odds. A site may make them coarse before they leave.
AUC_CELLS = 2**16
MEANS = ("mse", "accuracy", "log_loss")


def log_probabilities(outputs: np.ndarray) -> np.ndarray:
    """A column for each class. A single output is the log-odds of the second of two."""
    logits = outputs.astype(np.float64)
    if logits.shape[1] == 1:
        logits = np.column_stack([np.zeros(len(logits)), logits])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def measure(
    outputs: np.ndarray, y: np.ndarray, sizes: np.ndarray, schema: Schema, detailed: bool
) -> Reply:
    """Each client's totals over its rows. In detail, also a constant's totals, and AUC."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    reply = Reply(rows={"rows": sizes})
    if schema.classes is None:
        by_row = {"mse": ((outputs[:, 0] - y) * schema.target_scale) ** 2}
        values = y * schema.target_scale + schema.target_center
        constant = {"mse": (values - schema.target_mean) ** 2}
    else:
        log_p = log_probabilities(outputs)
        by_row = {"accuracy": log_p.argmax(1) == y, "log_loss": -log_p[np.arange(len(y)), y]}
        shares = np.maximum(np.array(schema.class_shares), 1e-12)
        constant = {"accuracy": y == shares.argmax(), "log_loss": -np.log(shares[y])}
        if detailed:
            reply.rows["auc"], reply.sums["histograms"] = _ranking(log_p, y, owners, len(sizes))
            reply.sums["coarse"] = 0
    if detailed:
        by_row |= {f"constant_{name}": values for name, values in constant.items()}
    reply.rows |= {name: np.bincount(owners, v, len(sizes)) for name, v in by_row.items()}
    return reply


def means(totals: Arrays, prefix: str = "") -> dict[str, float]:
    """Over all the rows of the clients whose totals these are."""
    rows = totals["rows"].sum() if totals else 0
    names = [name for name in MEANS if rows and prefix + name in totals]
    return {name: float(totals[prefix + name].sum() / rows) for name in names}


def pool(reply: Reply, part: str, population: int) -> dict[str, Any]:
    """The `metrics` of summary.json for one part, from a detailed reply."""
    metrics: dict[str, Any] = {f"{part}_rows": int(reply["rows"].sum())}
    metrics |= {f"{part}_{name}": value for name, value in means(reply.rows).items()}
    if "histograms" in reply.sums:
        metrics[f"{part}_auc"] = _pooled_auc(reply["histograms"])
    metrics |= {f"constant_{part}_{n}": v for n, v in means(reply.rows, "constant_").items()}
    trained = reply.clients < population
    if not trained.all():
        for group, chosen in (("seen", trained), ("unseen", ~trained)):
            totals = {name: values[chosen] for name, values in reply.rows.items()}
            metrics |= {f"{group}_{part}_{name}": value for name, value in means(totals).items()}
    main = "mse" if "mse" in reply.rows else "accuracy"
    metrics[f"{part}_{main}_spread"] = _spread(reply[main] / reply["rows"], main == "mse")
    return metrics


def by_client(reply: Reply, part: str) -> Arrays:
    """Columns of clients.csv, from a detailed reply."""
    columns = {f"{part}_{n}": reply[n] / reply["rows"] for n in MEANS if n in reply.rows}
    if "auc" in reply.rows:
        columns[f"{part}_auc"] = reply["auc"]
    constants = [name for name in MEANS if name in reply.rows]
    return columns | {
        f"constant_{part}_{n}": reply[f"constant_{n}"] / reply["rows"] for n in constants
    }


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


def _ranking(
    log_p: np.ndarray, y: np.ndarray, owners: np.ndarray, clients: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each client's exact AUC, and histograms for the pooled one: each class against the rest."""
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


def _pooled_auc(histograms: np.ndarray) -> float | None:
    negative, positive = histograms[:, 0].astype(float), histograms[:, 1].astype(float)
    wins = (positive * (np.cumsum(negative, axis=1) - negative / 2)).sum(1)
    pairs = negative.sum(1) * positive.sum(1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None
