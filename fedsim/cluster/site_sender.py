"""A site's own rules, which all that it sends must pass."""

from collections.abc import Callable
from dataclasses import replace

from fedsim.aggregation.sender import Sender
from fedsim.base.errors import InputError
from fedsim.cluster.coarsening import coarsened
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import SCORE, Reply, Request

ROWS_REFUSED = (
    "This strategy needs embeddings or other results for each client, which can reveal rows. "
    "Its operator can allow that with `allow_rows: true` in site.yaml."
)


class SiteSender(Sender):
    def __init__(self, inner: Sender, allow_rows: bool, charge: Callable[[], None]) -> None:
        """`charge` is called before each release under the run's privacy plan."""
        self._inner, self._allow_rows, self._charge = inner, allow_rows, charge
        self.protects = inner.protects

    def clips(self, phase: str) -> bool:
        return self._inner.clips(phase)

    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        return self._inner.reduce(phase, reply, chunk)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        if self.clips(request.phase):
            self._charge()
        if not self._allow_rows:
            reply = _without_rows(request.phase, reply)
        return self._inner.seal(request, reply, cohort)


def _without_rows(phase: str, reply: Reply) -> Reply:
    if (
        phase != SCORE and reply.rows
    ):  # only a site of one client gives scores, which are its totals
        raise InputError(ROWS_REFUSED)
    if phase == SCORE and "histograms" in reply.sums:
        coarse = {"histograms": coarsened(reply["histograms"]), "coarse": 1}
        return replace(reply, sums=reply.sums | coarse)
    return reply
