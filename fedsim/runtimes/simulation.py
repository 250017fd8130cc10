"""What the runtimes share in which one process reads all the data."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.serverapp import Grid

from fedsim.base.errors import InputError
from fedsim.base.settings import Whole
from fedsim.config.config import Config, Runtime
from fedsim.data.dataset import Dataset, partition_and_split
from fedsim.data.public import with_unlisted_warnings
from fedsim.data.rows import Rows
from fedsim.data.split import site_stratifies
from fedsim.method.census import Census

NodeRows = tuple[int, dict[str, Rows]]  # a node's first client, and its rows by part


@dataclass(kw_only=True)
class Simulation(Runtime):
    """This process reads all the data, and deals it to the nodes."""

    state_mb: Whole

    def open(self, config: Config) -> tuple[Grid, Census]:
        dataset, census = simulated_data(config)
        rows = dataset.by_node(census.bounds.tolist())
        return self.start(len(census.bounds) - 1, rows, config), census

    def on_disk(self, state_bytes: int) -> bool:
        return state_bytes > self.state_mb * 2**20

    @abstractmethod
    def start(self, count: int, rows: Iterable[NodeRows], config: Config) -> Grid:
        """A node for each entry of `rows`, in place of any earlier ones."""


def simulated_data(config: Config) -> tuple[Dataset, Census]:
    source = config.data.load()
    if config.data.public:
        source = with_unlisted_warnings(source, config.data)
    stratify = site_stratifies(config.strategy.unit if config.score_share else None)
    dataset = partition_and_split(source, config.data, config.partition, config.seed, 0, stratify)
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
