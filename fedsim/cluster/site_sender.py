"""A site's own rules, which all that it sends must pass."""

from collections.abc import Callable
from dataclasses import replace

from fedsim.aggregation.sender import Sender
from fedsim.base.errors import InputError
from fedsim.cluster.coarsening import coarse_scores, least_scored
from fedsim.cluster.site import Site
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import INFLUENCE, SCORE, Reply, Request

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
        self._least = least_scored(site)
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
        if request.phase == SCORE and self._least > 1:
            if INFLUENCE in request.arrays:  # its totals would tell each group's outcomes
                raise InputError("It sends only coarse scores, and no AUC by group.")
            reply = replace(reply, sums=coarse_scores(reply.sums, self._least))
        return self._inner.seal(request, reply, cohort)
