"""For a method whose unit is the row: which of a node's rows take part in a round."""

from functools import partial

import numpy as np

from fedsim.base import randomness
from fedsim.method.client import Cohort, NodeData
from fedsim.privacy.guard import NodeGuard
from fedsim.privacy.ledger import Spend


class RowBatches:
    def __init__(self, site: NodeData, guard: NodeGuard | None) -> None:
        public = partial(randomness.generator, site.seed)
        keyed = guard.secret if guard and guard.plan.secret_cohorts else public
        self._offsets = site.train.offsets
        self._schedules = [
            site.participation.schedule(size, site.total_rows, randomness.within(keyed, client))
            for client, size in enumerate(site.train.sizes.tolist(), site.first)
        ]
        self._spend = Spend(guard.plan, len(site.train.y)) if guard else None
        self._charged = 0  # the latest round

    def of(self, sites: Cohort) -> Cohort:
        """Those sites' rows whose turn it is, each as a client of one row."""
        rows = self._rows(sites.round)
        index = np.searchsorted(self._offsets, rows, side="right") - 1
        asked = np.isin(index, sites.index)
        rows, index = rows[asked], index[asked]
        site_ids = sites.ids[np.searchsorted(sites.index, index)]
        ids = (site_ids << 32) + rows - self._offsets[index]
        return Cohort(ids, index, rows, np.ones_like(rows), sites.seed, sites.round, sites.states)

    def _rows(self, round_: int) -> np.ndarray:
        """Under privacy, rounds that were missed or came before a resume are charged too."""
        while self._spend is not None and self._charged < round_:
            self._spend.charge(self._scheduled(self._charged + 1), self._charged + 1)
            self._charged += 1
        return self._scheduled(round_)

    def _scheduled(self, round_: int) -> np.ndarray:
        return np.concatenate([s(round_) + self._offsets[i] for i, s in enumerate(self._schedules)])
