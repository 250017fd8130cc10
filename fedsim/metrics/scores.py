"""Scores: clients measure their own rows, and the server pools the measures."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.data.rows import CHUNK, Rows, spans
from fedsim.data.schema import Classification, log_probabilities
from fedsim.metrics import ranking, whole_sets
from fedsim.models.model import Model
from fedsim.protocol.messages import INFLUENCE, Reply, Request
from fedsim.stats.families import Response

MAIN = ("mse", "accuracy", "loss")  # the first of these that a run has
SHARES = PREDICTED, OBSERVED = "predicted_share", "observed_share"


def summed(rows: Arrays) -> Arrays:
    """A node's totals, from those of its clients."""
    return {name: np.array(values.sum()) for name, values in rows.items() if name != "auc"}


def totals_of(reply: Reply) -> Arrays:
    """By client; or, from secure sums, as if there were only one."""
    totals = {n: v for n, v in reply.sums.items() if n not in ("coarse", "num-examples")}
    totals = {n: v for n, v in totals.items() if not n.startswith(whole_sets.PREFIX)}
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
        metrics[f"{part}_auc"] = ranking.pooled_auc(reply["histograms"]) if are_numbers else None
    metrics |= {f"constant_{part}_{n}": v for n, v in means(totals, "constant_").items()}
    if not reply.rows:
        return metrics
    trained = reply.clients < population
    if not trained.all():
        for group, chosen in (("seen", trained), ("unseen", ~trained)):
            totals = {name: values[chosen] for name, values in reply.rows.items()}
            metrics |= {f"{group}_{part}_{name}": value for name, value in means(totals).items()}
    if len(reply.clients) > 1:  # a central test set says nothing of how clients differ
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


# -- Totals of the scores over random groups of held-out rows.
#
# Every run on the same rows has the same groups, so the spread of two runs' differences over the
# groups gives a paired interval, though no row's score leaves its client.

RANDOM_GROUPS = 100
GROUP_PREFIX = "groups/"  # marks a sum that has a total for each group
GROUPS_FILE = "score_groups.csv"


def assign_groups(rows: Rows, index: np.ndarray, ids: np.ndarray, how: str | int) -> np.ndarray:
    """The groups of some clients' rows. `rows` are all of the node's, and `index` picks from them.

    `how` is "rows", or "clients" to keep each in one piece, or a number of groups that the node
    fills evenly.
    """
    sizes = rows.sizes[index]
    if isinstance(how, int):
        shuffled = randomness.generator(0, "score groups").permutation(rows.offsets[-1])
        return shuffled[spans(rows.offsets[index], sizes)] % how
    if how == "clients":
        return np.repeat(ids % RANDOM_GROUPS, sizes)
    keys = np.repeat(randomness.client_keys(0, "score groups", 0, ids), sizes)
    places = spans(np.zeros_like(sizes), sizes)
    return (randomness.derive(keys, places) % np.uint64(RANDOM_GROUPS)).astype(np.int64)


def group_totals(groups: np.ndarray, values: Arrays) -> Arrays:
    """The sums of a reply, from a value for each row by name."""
    sums = {name: np.bincount(groups, each, RANDOM_GROUPS) for name, each in values.items()}
    sums["rows"] = np.bincount(groups, minlength=RANDOM_GROUPS)
    return {GROUP_PREFIX + name: each for name, each in sums.items()}


def groups_of(sums: Arrays) -> Arrays:
    return {
        name.removeprefix(GROUP_PREFIX): v
        for name, v in sums.items()
        if name.startswith(GROUP_PREFIX)
    }


# -- A node's scores for its clients: the task's, and those that a module defines.


def score_clients(
    model: Model,
    parameters: np.ndarray,
    rows: Rows,
    request: Request,
    groups: np.ndarray | None,
    batch_size: int | None = None,
    response: Response | None = None,
) -> Reply:
    """Each client's totals over its rows. In detail, also a constant's, AUC and random groups'.

    `parameters` is one vector, or a row for each client. `batch_size` is that of training.
    """
    response = response or Response.marked(model.schema, request.arrays)
    task, detailed, blocks, kept = response.task, request.options["detailed"], [], []
    ranks = detailed and model.predicts and isinstance(task, Classification) and not task.shape
    states: Arrays = {}
    for outputs, y, own in _evaluated(model, parameters, rows, batch_size):
        if model.summed_metrics:
            states = {
                n: states.get(n, 0) + v for n, v in whole_sets.states(model, outputs, y).items()
            }
        # Only a linear model has a family or an offset, and its rows come in one block.
        outputs, y = response.outputs(outputs, response.offset(rows), rows.x), response.target(y)
        usual = task.scores(outputs, y) if model.predicts else {}
        constant = task.constant_scores(y) if model.predicts and detailed else {}
        if ranks and isinstance(task, Classification):
            kept.append(log_probabilities(outputs))
            usual |= chance_scores(np.exp(kept[-1]), y)
            constant["brier"] = chance_scores(np.tile(task.shares, (len(y), 1)), y)["brier"]
        blocks.append(
            usual | own | {f"constant_{n}": v for n, v in constant.items() if n not in own}
        )
    values = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    reply = Reply(states, {"rows": rows.sizes})
    if INFLUENCE in request.arrays:
        values = {"auc": ranking.influence_by_row(request[INFLUENCE], np.concatenate(kept), rows.y)}
    else:
        if ranks:
            log_p = np.concatenate(kept)
            reply.rows["auc"], histograms = ranking.ranking(log_p, rows)
            reply.sums |= {"histograms": histograms, "coarse": 0}
            reply.sums["calibration"] = ranking.calibration_sums(np.exp(log_p), rows.y)
        for name, each in values.items():
            reply.rows[name] = np.bincount(rows.owners, each, len(rows.sizes))
    if groups is not None:
        # Rows that share their batch's score would pass for independent, and narrow an interval.
        unfit = {*SHARES, *model.batched_scores}
        judged = {
            n: v for n, v in values.items() if not n.startswith("constant_") and n not in unfit
        }
        reply.sums |= group_totals(groups, judged)
    return reply


def _evaluated(
    model: Model, parameters: np.ndarray, rows: Rows, batch_size: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, Arrays]]:
    """Outputs, targets and the module's own scores. Outputs for each token come in blocks."""
    task, shared = model.schema.task, parameters.ndim == 1
    if not (task.shape or model.has_own_scores):
        if shared:
            yield model.outputs(parameters, rows.x), rows.y, {}
        else:
            yield model.own_outputs(parameters, rows.x, rows.sizes), rows.y, {}
        return
    step = max(1, CHUNK // (task.places * task.outputs))
    if model.batched_scores and batch_size:
        step = max(1, step // batch_size) * batch_size
    # As in training, no batch holds two clients' rows.
    offsets = rows.offsets[[0, -1]] if shared and not model.batched_scores else rows.offsets
    vectors = repeat(parameters) if shared else parameters
    for own, start, end in zip(vectors, offsets, offsets[1:], strict=False):
        for first in range(start, end, step):
            block = slice(first, min(first + step, end))
            outputs, own_scores = model.evaluate(own, rows.x[block], rows.y[block], batch_size)
            yield outputs, rows.y[block], own_scores
