"""What every runtime does: it finds or starts the nodes, and gives the Grid that reaches them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from fedsim.base.errors import InputError, RunError
from fedsim.base.settings import Count, Whole
from fedsim.data.dataset import Dataset, partition_and_split
from fedsim.data.public import with_unlisted_warnings
from fedsim.data.rows import Rows
from fedsim.protocol.messages import Arrays

if TYPE_CHECKING:
    from fedsim.config.checking import Config

NodeRows = tuple[int, dict[str, Rows]]  # a node's first client, and its rows by part


class NodeLost(RunError):
    """A node died with its state, so all must go back to the last checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Census:
    """Who the clients are, and where."""

    names: pd.Index  # of all clients
    population: int  # the first so many clients have training rows
    bounds: np.ndarray  # the i-th node hosts the clients from bounds[i] up to bounds[i + 1]
    target: str
    fingerprint: str  # a resume needs the same
    warnings: list[str]
    missing: pd.DataFrame | None  # empty cells, by client and column
    imputed: bool  # whether any of them are filled in
    scored: np.ndarray  # whether each client gives its scores
    truth: Arrays = field(default_factory=dict)  # of generated data


@dataclass(kw_only=True)
class Runtime(ABC):
    nodes: Count

    # Deployed nodes keep their own state, and can't be rewound to a checkpoint.
    deployed: ClassVar[bool] = False

    def adapt(self, tree: dict[str, Any]) -> None:  # noqa: B027
        """Change what the runtime decides for the other groups, before they are built."""

    def recall(self, vault: Path) -> None:  # noqa: B027
        """Before a resume: `vault` is the run's checkpoint folder."""

    def session(self) -> AbstractContextManager[None]:
        """All that the runtime starts ends with this."""
        return nullcontext()

    @abstractmethod
    def open(self, config: "Config") -> tuple[Grid, Census]: ...

    def on_disk(self, state_bytes: int) -> bool:
        """Whether the clients' state goes in files in the run's folder."""
        return False


@dataclass(kw_only=True)
class Simulation(Runtime):
    """This process reads all the data, and deals it to the nodes."""

    state_mb: Whole

    def open(self, config: "Config") -> tuple[Grid, Census]:
        dataset, census = simulated_data(config)
        shares = dataset.shares(census.bounds.tolist())
        return self.start(len(census.bounds) - 1, shares, config), census

    def on_disk(self, state_bytes: int) -> bool:
        return state_bytes > self.state_mb * 2**20

    @abstractmethod
    def start(self, count: int, shares: Iterable[NodeRows], config: "Config") -> Grid:
        """A node for each share, in place of any earlier ones."""


def simulated_data(config: "Config") -> tuple[Dataset, Census]:
    source = config.data.load()
    if config.data.public:
        source = with_unlisted_warnings(source, config.data)
    dataset = partition_and_split(source, config.data, config.partition, config.seed)
    count = config.strategy.nodes(config.runtime.nodes, dataset.population)
    if count > dataset.population:
        raise InputError(
            f"runtime.nodes={count} is more than the {dataset.population:,} clients. Lower it."
        )
    return dataset, Census(
        names=dataset.names,
        population=dataset.population,
        bounds=dataset.bounds(count),
        target=dataset.source.target,
        fingerprint=dataset.fingerprint(),
        warnings=dataset.warnings,
        missing=dataset.missing,
        imputed=dataset.imputed,
        scored=np.ones(len(dataset.names), bool),
        truth=dataset.truth,
    )
