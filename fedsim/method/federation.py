"""What the server knows of the federation, and how it learns it."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.data import statistics
from fedsim.data.readers.checks import case_warnings
from fedsim.data.schema import Schema
from fedsim.models.model import LinearModel, Model
from fedsim.participation import All, Participation
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import Arrays, Reply, Request, from_json_array, merge
from fedsim.runtimes.simulation import Census

if TYPE_CHECKING:
    from fedsim.config.checking import Config


@dataclass(frozen=True, kw_only=True)
class Federation(Census):
    channel: Channel
    sizes: Arrays  # each client's number of rows, by part
    scale: str
    public: bool  # whether the schema was given, and not learnt from the rows
    schema: Schema
    model: Model
    participation: Participation
    seed: int
    rounds: int
    deployed: bool
    state_bytes: int  # that all clients remember between rounds
    state_on_disk: bool

    def ask(self, request: Request, clients: np.ndarray | None = None, round_: int = 0) -> Reply:
        """Ask outside the schedule of participation: by default, all that have training rows."""
        clients = self.channel.everyone[: self.population] if clients is None else clients
        return merge(self.channel.ask_nodes(request, clients, round_))

    def poll(self, request: Request, clients: np.ndarray | None = None, round_: int = 0) -> Reply:
        """As `ask`, but absent clients are done without."""
        clients = self.channel.everyone[: self.population] if clients is None else clients
        return merge(self.channel.poll(request, clients, round_))

    def scorable(self, part: str) -> np.ndarray:
        """The clients that have such rows, and give their scores."""
        return np.flatnonzero(self.sizes[part] * self.scored)

    @property
    def linear(self) -> bool:
        return isinstance(self.model, LinearModel)

    @property
    def least_squares(self) -> bool:
        """Whether the model is linear regression, which can be solved exactly."""
        return self.linear and self.schema.classes is None

    def require_everyone(self) -> None:
        if not isinstance(self.participation, All):
            raise InputError("This strategy needs every client. Use participation=all.")

    def require_no_batch_statistics(self) -> None:
        if not self.linear:
            from fedsim.training.examples import refuse_batch_statistics

            refuse_batch_statistics(self.model.network)

    def require_linear(self, strategy: str) -> None:
        if not self.linear or self.scale != "standard":
            raise InputError(
                f"strategy={strategy} needs model=linear and data.scale=standard. "
                "Its results are in the data's own units all the same."
            )

    def rng(self, purpose: str, *keys: int) -> np.random.Generator:
        return randomness.generator(self.seed, purpose, *keys)


def connect(config: "Config") -> Federation:
    """Reach the nodes, and agree with them on how rows are encoded."""
    grid, census = config.runtime.open(config)
    channel = Channel(grid, census.bounds)
    replies = channel.ask_nodes(Request("node.describe"), channel.everyone)
    descriptions = [from_json_array(reply.sums.pop("description")) for reply in replies]
    schema = statistics.pool(descriptions, census.target, config.data.scale)
    if config.runtime.deployed:
        census.warnings.extend([w for w in _spelling_warnings(schema) if w not in census.warnings])
    sizes = merge(replies).rows
    model = config.build_model(schema)
    options = {"schema": json.dumps(asdict(schema)), "total_rows": int(sizes["train"].sum())}
    encoded = channel.ask_nodes(Request("node.encode", options=options), channel.everyone)
    state_bytes = int(merge(encoded)["state_bytes"])
    return Federation(
        **vars(census),
        channel=channel,
        sizes=sizes,
        scale=config.data.scale,
        public=bool(config.data.public),
        schema=schema,
        model=model,
        participation=config.participation,
        seed=config.seed,
        rounds=config.rounds,
        deployed=config.runtime.deployed,
        state_bytes=state_bytes,
        state_on_disk=config.runtime.on_disk(state_bytes),
    )


def _spelling_warnings(schema: Schema) -> list[str]:
    """Each site checks only its own levels, and may spell them unlike the others."""
    pooled = schema.columns | {schema.target: schema.classes}
    return case_warnings({name: pd.Categorical(levels or []) for name, levels in pooled.items()})
