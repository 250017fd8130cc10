"""A node's scores for its clients: the task's, and those that a module defines."""

from collections.abc import Iterator

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data import scores
from fedsim.data.rows import CHUNK, Rows
from fedsim.data.task import Classification, log_probabilities
from fedsim.models.model import Model
from fedsim.protocol.messages import Reply
from fedsim.stats.response import Response


def score(
    model: Model,
    parameters: np.ndarray,
    rows: Rows,
    detailed: bool,
    response: Response | None = None,
) -> Reply:
    """Each client's totals over its rows. In detail, also a constant's totals, and AUC.

    `parameters` is one vector, or a row for each client.
    """
    response = response or Response(model.schema)
    task, blocks, kept = response.task, [], []
    ranks = detailed and model.predicts and isinstance(task, Classification) and not task.shape
    for outputs, y, own in _evaluated(model, parameters, rows):
        # Only a linear model has a family or an offset, and its rows come in one block.
        outputs, y = response.outputs(outputs, response.offset(rows)), response.target(y)
        usual = task.scores(outputs, y) if model.predicts else {}
        constant = task.constant_scores(y) if model.predicts and detailed else {}
        blocks.append(
            usual | own | {f"constant_{n}": v for n, v in constant.items() if n not in own}
        )
        kept += [outputs] if ranks else []
    reply = Reply(rows={"rows": rows.sizes})
    if ranks:
        log_p = log_probabilities(np.concatenate(kept))
        reply.rows["auc"], reply.sums["histograms"] = scores.ranking(log_p, rows)
        reply.sums["coarse"] = 0
    for name in blocks[0]:
        values = np.concatenate([block[name] for block in blocks])
        reply.rows[name] = np.bincount(rows.owners, values, len(rows.sizes))
    return reply


def _evaluated(
    model: Model, parameters: np.ndarray, rows: Rows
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
    offsets = rows.offsets[[0, -1]] if shared else rows.offsets
    for own, start, end in zip(np.atleast_2d(parameters), offsets, offsets[1:], strict=False):
        for first in range(start, end, step):
            block = slice(first, min(first + step, end))
            outputs, own_scores = model.evaluate(own, rows.x[block], rows.y[block])
            yield outputs, rows.y[block], own_scores
