"""A site's own rules, which all that it sends must pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedsim.aggregation.sender import Sender
from fedsim.base.errors import InputError
from fedsim.cluster.coarsening import FEWEST_ROWS, coarsened
from fedsim.cluster.site import Site
from fedsim.data import random_groups
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import SCORE, Reply, Request

ROWS_REFUSED = (
    "This strategy needs embeddings or other results for each client, which can reveal rows. "
    "Its operator can allow that with `allow_rows: true` in site.yaml."
)


class SiteSender(Sender):
    def __init__(
        self,
        inner: Sender,
        site: Site,
        charge: Callable[[], None],
        check: Callable[[Request, Reply, Cohort], None],
    ) -> None:
        """`charge` is called before each release under the run's plan, and `check` before all."""
        self._inner, self._allow_rows = inner, site.allow_rows
        self._charge, self._check = charge, check
        self._least_bin = max(site.min_cell or 1, 1 if site.allow_rows else FEWEST_ROWS)
        self.protects = inner.protects

    def open(self, request: Request) -> None:
        self._inner.open(request)

    def clips(self, phase: str) -> bool:
        return self._inner.clips(phase)

    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        return self._inner.reduce(phase, reply, chunk)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        # Without allow_rows, a site gives scores only where just their totals leave.
        if request.phase != SCORE and reply.rows and not self._allow_rows:
            raise InputError(ROWS_REFUSED)
        self._check(request, reply, cohort)
        if self.clips(request.phase):
            self._charge()
        if request.phase == SCORE and self._least_bin > 1:
            reply = replace(reply, sums=reply.sums | self._coarse(reply.sums))
        return self._inner.seal(request, reply, cohort)

    def _coarse(self, sums: dict[str, Any]) -> dict[str, Any]:
        """Those of the scores' sums that could show a few rows, made coarser."""
        coarse: dict[str, Any] = random_groups.merged(sums, self._least_bin)
        if "histograms" in sums:
            coarse |= {"histograms": coarsened(sums["histograms"], self._least_bin), "coarse": 1}
        return coarse
