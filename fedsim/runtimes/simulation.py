"""What the runtimes share in which one process reads all the data."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from fedsim.base.errors import InputError
from fedsim.base.settings import Whole
from fedsim.config.config import Config, Runtime
from fedsim.config.release import REHEARSE
from fedsim.data import comparing, copies, public_file
from fedsim.data.dataset import Dataset, partition_and_split
from fedsim.data.partition import Natural
from fedsim.data.public import with_listed_levels
from fedsim.data.rows import Rows
from fedsim.method.census import Census

NodeRows = tuple[int, dict[str, Rows]]  # a node's first client, and its rows by part


@dataclass(kw_only=True)
class Simulation(Runtime):
    """This process reads all the data, and deals it to the nodes."""

    state_mb: Whole

    _resuming = False

    def recall(self, vault: Path) -> None:
        self._resuming = True

    def open(self, config: Config) -> tuple[Grid, Census]:
        dataset, census = simulated_data(config)
        census.warnings += findings(dataset, config, self._resuming)
        rows = dataset.by_node(census.bounds.tolist())
        return self.start(len(census.bounds) - 1, rows, config), census

    def on_disk(self, state_bytes: int) -> bool:
        return state_bytes > self.state_mb * 2**20

    @abstractmethod
    def start(self, count: int, rows: Iterable[NodeRows], config: Config) -> Grid:
        """A node for each entry of `rows`, in place of any earlier ones."""


def findings(dataset: Dataset, config: Config, resuming: bool) -> list[str]:
    """Warnings of clients that disagree. A copied client is refused, unless the run has begun."""
    source = dataset.source
    if not isinstance(source.x, pd.DataFrame):
        return []
    groups, warnings = list[list[str]](), list[str]()
    if source.client is not None and isinstance(config.partition, Natural):
        groups, warnings = copies.find(source, source.client)
    copied = [f"Clients {copies.message(names)}" for names in groups]
    if copied and not resuming:
        raise InputError(
            f"{copied[0]} Remove the copy's file or rows, or pick the other files with a glob in "
            "data.path."
        )
    return copied + warnings + comparing.warnings(dataset)


def simulated_data(config: Config) -> tuple[Dataset, Census]:
    source = config.data.load()
    if config.must_cover and not config.data.is_published:
        public_file.require(public_file.blanks_for(source, config.data), config.data, REHEARSE)
    if config.data.public:
        source = with_listed_levels(source, config.data, config.unlisted_levels)
    dataset = partition_and_split(
        source, config.data, config.partition, config.seed, 0, config.stratifies
    )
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
