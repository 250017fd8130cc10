"""A checked config: every group built into the object that it describes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from flwr.serverapp import Grid
from pydantic import StrictBool

from fedsim.aggregation.updates import UpdateSteps
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Name, Whole
from fedsim.data.partition import Partition
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.data.source import DataSettings, Loader, Source
from fedsim.data.statistics import Description
from fedsim.method.client import Client
from fedsim.method.clock import Speeds
from fedsim.method.declaration import is_built_in
from fedsim.method.federation import Census
from fedsim.method.node import Node
from fedsim.method.strategy import Strategy
from fedsim.models.model import Model
from fedsim.models.settings import ModelSettings, Start
from fedsim.participation import Participation
from fedsim.privacy.settings import Privacy

USUAL_SCORE_SHARE = 0.1


@dataclass(kw_only=True)
class RunSettings:
    seed: Whole
    rounds: Count
    evaluate_every: Whole
    out: Name | None
    device: Literal["auto", "cpu", "cuda"]
    tensorboard: StrictBool
    # Where the user's own modules are, so that a run can be opened from elsewhere.
    workdir: Path
    init: Path | None = None
    edition: Count = 1  # see migrations.py


@dataclass(kw_only=True)
class Runtime(ABC):
    """It finds or starts the nodes, and gives the Grid that reaches them."""

    nodes: Count

    # Deployed nodes keep their own state, and can't be rewound to a checkpoint.
    deployed: ClassVar[bool] = False

    def adapt(self, tree: dict[str, Any]) -> None:  # noqa: B027
        """Change what the runtime decides for the other groups, before they are built."""

    def check_given_objects(self) -> None:
        """Where the data or the module come from Python."""
        raise InputError(
            "Only runtime=local takes a module or a data set from Python, as other nodes make "
            "their own. Write functions for model._target_ and data.factory."
        )

    def masks_sums(self) -> bool:
        """Whether the server sees only the total of the nodes' sums."""
        return False

    def recall(self, secrets_folder: Path) -> None:  # noqa: B027
        """Before a resume: `secrets_folder` is the run's checkpoint folder."""

    def compare_sites(
        self, config: "Config", told: list[Description], whole: list[Description], target: str
    ) -> list[str]:
        """Warnings of real sites that disagree, from their descriptions and the pooled one."""
        return []

    def session(self) -> AbstractContextManager[None]:
        """All that the runtime starts ends with this."""
        return nullcontext()

    def hold(self, config: "Config") -> Loader | None:
        """When a study opens: the rows for all its fits, where this process is to hold them."""
        return None

    def join_study(self, first: "Runtime") -> None:  # noqa: B027
        """Before a fit of an open study: `first` is in a session for as long as that is open."""

    @abstractmethod
    def open(self, config: "Config") -> tuple[Grid, Census]: ...

    def on_disk(self, state_bytes: int) -> bool:
        """Whether the clients' state goes in files in the run's folder."""
        return False


@dataclass(kw_only=True)
class Config(RunSettings):
    strategy_name: str
    strategy: Strategy
    make_client: Callable[[], Client]
    data: DataSettings
    partition: Partition
    model: ModelSettings
    participation: Participation
    privacy: Privacy | None
    runtime: Runtime
    # The same, as plain values with absolute paths: what config.yaml holds.
    tree: dict[str, Any]
    unlisted_levels: str | None  # what becomes of those that data.public lacks, as `data.missing`
    is_measuring: bool = False  # whether it is one of many runs that share their settings
    must_cover: bool = False  # whether all that its ε wouldn't cover is refused
    stratifies: bool = True  # whether a simulation splits the rows by class
    update_steps: UpdateSteps = field(default_factory=UpdateSteps)
    speeds: Speeds | None = None
    held: Loader | None = None  # an open study's rows
    _model: Model | None = None

    @property
    def is_release(self) -> bool:
        """A private run is a release, with secret noise, or else a rehearsal, with the seed's."""
        return self.privacy is not None and self.privacy.noise_source == "entropy"

    @property
    def hides_clients(self) -> bool:
        return self.is_release and self.strategy.unit == "client"

    @property
    def shows_sizes(self) -> bool:
        """Whether the method may need each client's number of rows, which masks otherwise hide."""
        strategy, sends_rows = self.strategy, self.make_client().sends_rows
        return sends_rows or strategy.declaration.reads_sizes or not is_built_in(strategy)

    @property
    def score_share(self) -> float:
        """Of the budget, for scores with noise."""
        if self.privacy is None:
            return 0.0
        if self.privacy.score_share == "auto":
            return USUAL_SCORE_SHARE if self.data.has_bounds or self.is_release else 0.0
        return self.privacy.score_share

    def load_rows(self) -> Source:
        return self.data.load() if self.held is None else self.held(self.data)

    def build_model(self, schema: Schema) -> Model:
        """A model holds no state, so one serves the server and all the nodes of a process."""
        if self._model is None:
            self._model = self.model.build(schema, self.seed, self.device)
            if self.start is not None:
                self._model.adopt(self.start.tensors, f"init={self.init}", self.start.left_out)
        return self._model

    @cached_property
    def start(self) -> Start | None:
        return None if self.init is None else Start.read(self.init)

    def build_node(self, first: int, parts: dict[str, Rows]) -> Node:
        """A node for those rows, whose clients have the numbers from `first` on."""
        return Node(
            self.make_client(),
            first,
            parts,
            data=self.data,
            build_model=self.build_model,
            participation=self.participation,
            seed=self.seed,
            update_steps=self.update_steps,
        )
