"""What a node holds for its clients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedsim.aggregation.sender import Sender
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.method.batches import RowBatches
from fedsim.models.model import Model

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from fedsim.training.trainer import Trainer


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
    sender: Sender
    transform: Callable[..., Any] | None
    cells: Rows | None = None  # the training rows as read, for a client that has `reads_cells`
    rounds: int = 1  # that the run was planned for
    private: bool = False
    least_rows: int = 1  # in a batch of local training, where a site's rules ask for more
    batches: RowBatches | None = None  # for a method whose unit is the row
    term_types: "dict[str, np.dtype]" = field(default_factory=dict)  # in the open request
    # At a site that sends no rows. It takes a file's name, each row's client, and the table.
    keep: "Callable[[str, np.ndarray, pd.DataFrame], None] | None" = None

    @property
    def train(self) -> Rows:
        return self.parts["train"]

    def trainer_for(self, rows: Rows) -> "Trainer":
        from fedsim.training.trainer import Trainer

        network, protects = self.model.network, self.sender.protects
        return Trainer(network, rows, protects, self.rounds, self.transform, self.least_rows)
