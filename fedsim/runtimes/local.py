"""Nodes in this process."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedsim.config.config import Config
from fedsim.method.node import Node
from fedsim.protocol.grid import LocalGrid
from fedsim.runtimes.simulation import NodeRows, Simulation


@dataclass(kw_only=True)
class LocalRuntime(Simulation):
    def __post_init__(self) -> None:
        self.hosted: list[Node] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.hosted.clear()  # they are in a cycle with the config, and would pile up in a sweep

    def start(self, count: int, rows: Iterable[NodeRows], config: Config) -> Grid:
        self.hosted = [config.build_node(first, parts) for first, parts in rows]
        return LocalGrid(self.hosted)
