"""What a node holds for its clients."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.aggregation.door import Door
from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.models.model import Model
from fedsim.participation import Schedule
from fedsim.privacy.mechanism import Spend
from fedsim.privacy.settings import TRAIN
from fedsim.protocol.state import Cohort

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.training.trainer import Trainer


class RowBatches:
    """For a method whose unit is the row: which of a node's rows answer a request."""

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


@dataclass(kw_only=True)
class NodeData:
    """A client's `self.site`.

    Attributes:
        train: The encoded training rows of the node's clients, end to end: `x`, `y`, each client's
            `sizes`, and `of(index)` for some clients' rows.
        schema: How the rows are encoded, with the numbers of `inputs` and `outputs`.
        model: Has `size`, the length of the flat vector of parameters, and its `initial` value.

    Example:
        rows = self.site.train.of(cohort.index)
    """

    first: int  # its clients have the numbers from this one on
    parts: dict[str, Rows]
    schema: Schema
    model: Model
    seed: int
    transform: Callable[..., Any] | None
    cells: Rows | None = None  # the training rows as read, if the client `reads_cells`
    rounds: int = 1  # that the run was planned for
    private: bool = False
    least_rows: int = 1  # in a batch of local training, where a site's rules ask for more
    batches: RowBatches | None = None  # for a method whose unit is the row
    quantities: Collection[str] = ()  # the columns whose values a site won't count one by one
    # What a site's rules hold back, for a method that declares `by`, `life_table` or `fits_alone`.
    undivided: Collection[str] | None = None  # columns; None leaves the counts to be checked
    intervals: Arrays | None = None  # in place of the rows' own
    withheld: Collection[int] = ()  # clients, by their numbers on the node
    door: Door = field(default_factory=Door)
    # At a site that sends no rows. It takes a file's name, each row's client, and the table.
    keep: "Callable[[str, np.ndarray, pd.DataFrame], None] | None" = None

    @property
    def train(self) -> Rows:
        return self.parts["train"]

    @property
    def keeps_units_apart(self) -> bool:
        """Whether the model may take many units at once where the noise is real."""
        if self.model.vetted:
            return True
        from fedsim.training.trial import keeps_units_apart

        return keeps_units_apart(self.model.network)

    def trainer_for(self, rows: Rows) -> "Trainer":
        from fedsim.training.trainer import Trainer

        network, protects = self.model.network, self.door.protects
        return Trainer(network, rows, protects, self.rounds, self.transform, self.least_rows)
