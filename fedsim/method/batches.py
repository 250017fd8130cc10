"""For a method whose unit is the row: which of a node's rows answer a request."""

from collections.abc import Collection

import numpy as np

from fedsim.participation import Schedule
from fedsim.privacy.form import TRAIN
from fedsim.privacy.ledger import Spend
from fedsim.protocol.cohort import Cohort


class RowBatches:
    def __init__(
        self,
        sizes: np.ndarray,
        schedules: list[Schedule],
        declared: Collection[str],
        spend: Spend | None,
    ) -> None:
        """Each client has a schedule for its rows. `declared` are the phases with statistics."""
        self._offsets = np.r_[0, np.cumsum(sizes)]
        self._schedules, self._declared, self._spend = schedules, declared, spend
        self._charged = 0  # the latest round

    def of(self, phase: str, clients: Cohort) -> Cohort:
        """Those clients' rows, each as a client of one row. In `train`, those whose turn it is."""
        if phase != TRAIN and phase not in self._declared:
            return clients
        rows = self._rows(clients.round) if phase == TRAIN else np.arange(self._offsets[-1])
        index = np.searchsorted(self._offsets, rows, side="right") - 1
        asked = np.isin(index, clients.index)
        rows, index = rows[asked], index[asked]
        owners = clients.ids[np.searchsorted(clients.index, index)]
        ids = (owners << 32) + rows - self._offsets[index]
        sizes = np.ones_like(rows)
        # Numbered after the clients, so that `site.train.of(cohort.index)` gives each its own row.
        index = len(self._schedules) + rows
        return Cohort(ids, index, rows, sizes, clients.seed, clients.round, clients.states)

    def _rows(self, round_: int) -> np.ndarray:
        """Under privacy, rounds that were missed or came before a resume are charged too."""
        while self._spend is not None and self._charged < round_:
            self._spend.charge(self.scheduled(self._charged + 1), self._charged + 1)
            self._charged += 1
        return self.scheduled(round_)

    def scheduled(self, round_: int) -> np.ndarray:
        return np.concatenate([s(round_) + self._offsets[i] for i, s in enumerate(self._schedules)])
