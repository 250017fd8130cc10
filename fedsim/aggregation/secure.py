"""Secure sums on the server, which has one only once every site has answered the same request.

The columns' statistics are pooled as such sums too, before the run begins.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from flwr.app import Message

from fedsim.aggregation import masks
from fedsim.aggregation.door import Plain, Query
from fedsim.aggregation.masks import FLOAT32_BITS
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.data import statistics
from fedsim.data.statistics import Description
from fedsim.data.tables import level_order
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import OWN_MODELS, Reply, Request, from_json_array, is_for_node, merge

ATTEMPTS = 5


class Secure(Plain):
    """A request is never put again to only some sites: all get it anew, and so have new masks."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._keys: str | None = None
        self._bits = list(FLOAT32_BITS)  # the first is in use

    def _messages(self, query: Query) -> list[Message]:
        has_nodes = bool(len(query.clients)) or query.to_all_nodes
        self._is_masked = has_nodes and not is_for_node(query.request.phase)
        if not self._is_masked:
            return super()._messages(query)
        self._keys = self._keys or self._signed_keys()
        options = query.request.options | {masks.KEYS: self._keys, masks.BITS: self._bits[0]}
        options.pop(OWN_MODELS, None)  # masks need sums of one shape
        request, to_all = replace(query.request, options=options), query.to_all_nodes
        return super()._messages(
            replace(query, request=request, to_all_nodes=to_all or query.is_round)
        )

    def _total(self, replies: Iterable[Message]) -> Reply:
        if not self._is_masked:
            return super()._total(replies)
        for attempt in range(ATTEMPTS):
            if attempt:
                replies = self.send(self._messages(self._query))
            with self._channel.tentatively() as keep:
                if (total := self._unmasked(list(replies))) is not None:
                    keep()
                    return total
        raise RunError(
            f"Some site was restarted in each of {ATTEMPTS} attempts at one secure sum. Once all "
            "nodes keep running, continue with `fedsim resume`."
        )

    def _unmasked(self, replies: list[Message]) -> Reply | None:
        """None if everyone must be asked again."""
        if any(reply.has_error() for reply in replies):  # a missing site has stopped the run
            self._keys = None
            return None
        answers = list(self._channel.accept(replies))
        uploads = [answer.sums for answer in answers if masks.CHECK in answer.sums]
        if not uploads:
            return merge(answers)
        if len(uploads) < self._channel.nodes:
            raise RunError(
                f"Only some sites have sums for '{self._query.request.phase}', but a secure sum "
                "needs all of them. Ask every client, or run without runtime.secure."
            )
        totals, misfits = masks.unmasked(uploads)
        if len(self._bits) > 1 and any(totals[name].dtype == np.float32 for name in misfits):
            del self._bits[0]
            return None
        totals |= {name: np.full(totals[name].shape, np.nan) for name in misfits}
        reply = merge(replace(answer, sums={}) for answer in answers)
        reply.sums = {name: sum_.item() if not sum_.ndim else sum_ for name, sum_ in totals.items()}
        return reply

    def _signed_keys(self) -> str:
        channel = self._channel
        replies = channel.send(channel.messages(Request(masks.KEY), channel.everyone, 0))
        return json.dumps([from_json_array(reply["key"]) for reply in channel.accept(replies)])


# -- Column statistics as secure sums: n, Σx and Σx² in exact fractions, and each level's count.

Levels = dict[str, list[str]]  # of all the sites, by the key that `_columns` gives


def unmasked_outline(description: Description) -> Description:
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


def column_sums(description: Description, levels: Levels, secret: bytes) -> Arrays:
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


def pooled_columns(outlines: list[Description], levels: Levels, totals: Arrays) -> Description:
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


def evened_sizes(has_rows: Arrays, totals: list[int]) -> Arrays:
    """By part, in place of the clients' own: the total, dealt evenly to those that have any."""
    sizes = {}
    for (part, flags), total in zip(has_rows.items(), totals, strict=True):
        each, rest = divmod(total, max(1, int(flags.sum())))
        sizes[part] = flags * (each + (np.cumsum(flags) <= rest))
    return sizes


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
    array, width = np.array(values, float), masks.WIDTHS["object"]
    if not np.all(np.abs(array) < 1e100):  # it will be found not to fit
        return np.full(len(array), Fraction(10**100))
    whole = masks.blurred(array, width, masks.own_noise(secret, array))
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
