"""The node's half of the statistics that fedsim itself asks for in a private run.

    scales   for each bounded column, with u in [−1, 1]: (1, u, 2u² − 1), or zeros if it is missing
    scores   whether a row's class is right, and the bin of its odds; or its capped squared error

Where clients are the units, each gives the mean over its rows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows, spans
from fedsim.data.task import log_probabilities
from fedsim.method.client import Client, is_built_in
from fedsim.privacy.form import SCALES
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request, from_json_array, merge
from fedsim.stats.response import Response

ODDS_BINS = 10  # for each class


class Survey(Client):
    """It answers beside the method's client, for the same rows and through the same sender."""

    def __init__(self, client: Client, cells: Rows | None) -> None:
        """`cells` are the training rows as they were read."""
        self._client, self._cells = client, cells
        self.site, self.states = client.site, client.states

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        with np.errstate(over="ignore", invalid="ignore"):  # the sender zeroes what isn't finite
            return merge(self._chunks(request, cohort))

    def _chunks(self, request: Request, cohort: Cohort) -> Iterator[Reply]:
        site = self.site
        # As in training, code that isn't fedsim's own sees one unit at a time.
        apart = site.sender.protects and not (site.model.vetted and is_built_in(self._client))
        measure = self._scales if request.phase == SCALES else self._scores
        step = 1 if apart else len(cohort)
        for part in (slice(first, first + step) for first in range(0, len(cohort), step)):
            own = replace(request, rows={name: rows[part] for name, rows in request.rows.items()})
            terms, sizes = measure(own, cohort[part], apart)
            units = cohort[part]
            if self._client.unit == "client" or not sizes.any():
                terms = {name: _means(values, sizes) for name, values in terms.items()}
            else:
                owners = units[np.repeat(np.arange(len(units)), sizes)]
                units = replace(owners, starts=spans(units.starts, sizes))
            yield site.sender.reduce(request.phase, Reply(terms=terms), units)

    def _scales(self, request: Request, cohort: Cohort, apart: bool) -> tuple[Arrays, np.ndarray]:
        assert self._cells is not None
        cells, low, high = self._cells, request["low"], request["high"]
        chosen = np.isin(cells.owners, cohort.index)
        names = from_json_array(request["names"])
        values = np.column_stack([cells.y if name is None else cells.x[name] for name in names])
        present = ~np.isnan(values[chosen])
        u = np.clip((2 * values[chosen] - low - high) / (high - low), -1, 1)
        moments = np.stack([np.ones_like(u), u, 2 * u**2 - 1], axis=1)
        return {"moments": np.where(present[:, None], moments, 0)}, cohort.sizes

    def _scores(self, request: Request, cohort: Cohort, apart: bool) -> tuple[Arrays, np.ndarray]:
        rows = self.site.parts[request.options["part"]].of(cohort.index)
        response = Response.marked(self.site.schema, request.arrays)
        linear = self._outputs(request, cohort, rows, apart)
        outputs, y = response.outputs(linear, response.offset(rows)), response.target(rows.y)
        scores = response.task.scores(outputs, y)
        if "mse" in scores:
            capped = np.fmin(scores["mse"] / request.options["cap"], 1)
            return {"error": capped[:, None] - 0.5}, rows.sizes
        terms = {"right": np.nan_to_num(scores["accuracy"])[:, None] - 0.5}
        if "odds" in request.options["statistics"].split():
            chance = np.nan_to_num(np.exp(log_probabilities(outputs)[:, 1]))
            bins = np.minimum((chance * ODDS_BINS).astype(int), ODDS_BINS - 1) + ODDS_BINS * y
            terms["odds"] = np.eye(2 * ODDS_BINS)[bins]
        return terms, rows.sizes

    def _outputs(self, request: Request, cohort: Cohort, rows: Rows, apart: bool) -> np.ndarray:
        model, shared = self.site.model, request["parameters"]
        if not len(rows.y):
            return np.zeros((0, model.schema.outputs))
        by_row = self._client.unit == "example"
        # A client's own model comes from all its rows, so one row could move the others' scores.
        own = None if by_row else self._client._own_parameters(request, cohort)
        if not apart:
            if own is None:
                return model.outputs(shared, rows.x)
            return model.own_outputs(own, rows.x, rows.sizes)
        outputs = []
        for x in np.split(rows.x, len(rows.x) if by_row else 1):
            if not model.vetted:
                model.network.forget(strict=True)
            outputs.append(model.outputs(shared if own is None else own[0], x))
        return np.concatenate(outputs)


def _means(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of each client's rows; zero for one that has none."""
    totals = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(totals, np.repeat(np.arange(len(sizes)), sizes), values)
    return (totals.T / np.maximum(sizes, 1)).T
