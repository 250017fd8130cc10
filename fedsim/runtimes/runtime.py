"""What every runtime does: it starts nodes, and gives the Grid that reaches them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.serverapp import Grid

from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.errors import RunError
from fedsim.models.model import Model
from fedsim.settings import Count, Whole

if TYPE_CHECKING:
    from fedsim.config import Config

Share = tuple[int, dict[str, Rows]]  # a node's first client, and its rows by part


class NodeLost(RunError):
    """A node died with its state, so all must go back to the last checkpoint."""


@dataclass(kw_only=True)
class Runtime(ABC):
    nodes: Count
    state_mb: Whole

    def session(self) -> AbstractContextManager[None]:
        """All that the runtime starts ends with this."""
        return nullcontext()

    @abstractmethod
    def start(
        self,
        count: int,
        shares: Iterable[Share],
        config: "Config",
        make_model: Callable[[Schema], Model],
    ) -> Grid:
        """A node for each share, in place of any earlier ones."""
