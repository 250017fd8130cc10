"""Simulation: one process reads all the data, and by default holds the nodes too."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.serverapp import Grid

from fedsim.base.errors import InputError
from fedsim.base.settings import Whole
from fedsim.config.checking import REHEARSE
from fedsim.config.config import Config, Runtime
from fedsim.data.dataset import Dataset, partition_and_split
from fedsim.data.disagreement import client_warnings, copy_message, find_copies
from fedsim.data.partition import Natural
from fedsim.data.public import blanks_for, require_public, with_listed_levels
from fedsim.data.rows import Rows
from fedsim.data.source import Loader, Source
from fedsim.data.tables import cohort
from fedsim.method.federation import Census
from fedsim.method.node import Node
from fedsim.protocol.channel import LocalGrid

NodeRows = tuple[int, dict[str, Rows]]  # a node's first client, and its rows by part


@dataclass(kw_only=True)
class Simulation(Runtime):
    """This process reads all the data, and deals it to the nodes."""

    state_mb: Whole

    _resuming = False

    def recall(self, secrets_folder: Path) -> None:
        self._resuming = True

    def hold(self, config: Config) -> Loader:
        return config.data.hold()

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
        groups, warnings = find_copies(source, source.client)
    copied = [f"Clients {copy_message(names)}" for names in groups]
    if copied and not resuming:
        raise InputError(
            f"{copied[0]} Remove the copy's file or rows, or pick the other files with a glob in "
            "data.path."
        )
    return copied + warnings + client_warnings(dataset)


def _refuse_made_up_units(source: Source, config: Config) -> None:
    is_dealt_afresh = source.client is not None and not isinstance(config.partition, Natural)
    if is_dealt_afresh and config.hides_clients:
        raise InputError(
            "This partition spreads each of the data's own clients over several made-up ones, and "
            "ε would hold only for those. Use partition=natural, or protect rows with "
            f"strategy=dp_sgd. {REHEARSE}"
        )


def simulated_data(config: Config) -> tuple[Dataset, Census]:
    source = config.load_rows()
    if is_secret := config.must_cover and not config.data.is_published:
        _refuse_made_up_units(source, config)
        require_public(blanks_for(source, config.data), config.data, REHEARSE)
    if config.data.public:
        source = with_listed_levels(source, config.data, config.unlisted_levels)
    dataset = partition_and_split(
        source, config.data, config.partition, config.seed, 0, config.stratifies, is_secret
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
        flow=cohort.counted(source),
        truth=dataset.truth,
    )


@dataclass(kw_only=True)
class LocalRuntime(Simulation):
    """Its nodes are in this process."""

    def __post_init__(self) -> None:
        self.hosted: list[Node] = []

    def check_given_objects(self) -> None:
        pass

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.hosted.clear()  # they are in a cycle with the config, and would pile up in a sweep

    def start(self, count: int, rows: Iterable[NodeRows], config: Config) -> Grid:
        self.hosted = [config.build_node(first, parts) for first, parts in rows]
        return LocalGrid(self.hosted)
