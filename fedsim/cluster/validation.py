"""Telling well-formed replies from others, without knowing the method."""

from collections import Counter
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedsim.aggregation.masks import KEY
from fedsim.privacy.form import TRAIN
from fedsim.protocol.messages import CHANGED, RELEASE, ROWS, SETUP, from_record, split_rows

IDLE = (("num-examples", ()),)  # the form of a reply with no sums
TEXTS = (*SETUP, KEY)  # phases whose replies hold JSON, of a length that differs between the sites


class ReplyValidator:
    """Replies to one request must have the same names and shapes, and finite sums in training.

    The form that most replies have is the right one. The form that such a request last got has
    a vote and a half, which settles ties and checks a lone reply.
    """

    def __init__(self, by_row: bool) -> None:
        self._by_row = by_row
        self._last: dict[Any, Any] = {}

    def malformed(self, asked: dict[str, RecordDict], replies: dict[str, RecordDict]) -> list[str]:
        forms = {site: _form(asked[site], reply) for site, reply in replies.items()}
        # Where rows take turns, a site may have none in a round, and then has no sums.
        if self._by_row:
            forms = {site: form for site, form in forms.items() if form != IDLE}
        if not forms:
            return []
        request = _kind_of_request(next(iter(asked.values())))
        votes: dict[Any, float] = dict(Counter(form for form in forms.values() if form is not None))
        if (last := self._last.get(request)) is not None:
            votes[last] = votes.get(last, 0) + 1.5
        winners = [form for form, count in votes.items() if count == max(votes.values())]
        if len(winners) != 1:
            return list(forms)
        self._last[request] = winners[0]
        return [site for site, form in forms.items() if form != winners[0]]


def _kind_of_request(content: RecordDict) -> Any:
    varying = ("request", "accepted", "server-round", RELEASE)
    options = [(k, str(v)) for k, v in content["config"].items() if k not in varying]
    arrays = content.array_records["arrays"].items()
    shapes = [
        (name, tuple(array.shape[1:] if name.startswith(ROWS) else array.shape))
        for name, array in arrays
    ]
    return tuple(sorted(options)), tuple(sorted(shapes))


def _form(asked: RecordDict, reply: RecordDict) -> Any:
    try:
        sums, rows = split_rows(from_record(reply.array_records["arrays"]))
        sums |= {n: np.array(v) for n, v in reply.metric_records["metrics"].items() if n != CHANGED}
    except Exception:  # whatever NumPy makes of bytes that are no array
        return None
    ids = asked.array_records["arrays"].get(ROWS + "id")
    phase, clients = asked["config"]["phase"], 1 if ids is None else ids.shape[0]
    if any(array.dtype.kind not in "fiub" for array in (*sums.values(), *rows.values())):
        return None
    if any(array.shape[:1] != (clients,) for array in rows.values()):
        return None
    is_summed = phase == TRAIN or RELEASE in asked["config"]
    if is_summed and not all(np.isfinite(array).all() for array in sums.values()):
        return None
    shapes = {name: () if phase in TEXTS else array.shape for name, array in sums.items()}
    shapes |= {ROWS + name: array.shape[1:] for name, array in rows.items()}
    return tuple(sorted(shapes.items()))
