"""A node's scores for its clients: the task's, and those that a module defines."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data import random_groups, ranking
from fedsim.data.rows import CHUNK, Rows
from fedsim.data.scores import SHARES, chance_scores
from fedsim.data.task import Classification, log_probabilities
from fedsim.models.model import Model
from fedsim.protocol.messages import INFLUENCE, Reply, Request
from fedsim.stats.response import Response


def score(
    model: Model,
    parameters: np.ndarray,
    rows: Rows,
    request: Request,
    groups: np.ndarray | None,
    batch_size: int | None = None,
) -> Reply:
    """Each client's totals over its rows. In detail, also a constant's, AUC and random groups'.

    `parameters` is one vector, or a row for each client. `batch_size` is that of training.
    """
    response, detailed = Response.marked(model.schema, request.arrays), request.options["detailed"]
    task, blocks, kept = response.task, [], []
    ranks = detailed and model.predicts and isinstance(task, Classification) and not task.shape
    for outputs, y, own in _evaluated(model, parameters, rows, batch_size):
        # Only a linear model has a family or an offset, and its rows come in one block.
        outputs, y = response.outputs(outputs, response.offset(rows)), response.target(y)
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
    reply = Reply(rows={"rows": rows.sizes})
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
        reply.sums |= random_groups.totals(groups, judged)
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
