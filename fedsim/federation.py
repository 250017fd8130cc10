"""What the server knows of the federation, and how it learns it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedsim import randomness
from fedsim.channel import Channel
from fedsim.data import statistics
from fedsim.data.dataset import load_dataset
from fedsim.data.schema import Schema
from fedsim.errors import InputError
from fedsim.messages import Arrays, Reply, Request, from_json_array, merge, to_json_array
from fedsim.models.model import LinearModel, Model
from fedsim.participation import All, Participation

if TYPE_CHECKING:
    from fedsim.config import Config


@dataclass(frozen=True, kw_only=True)
class Federation:
    channel: Channel
    names: pd.Index  # of all clients
    population: int  # the first so many clients have training rows
    sizes: Arrays  # each client's number of rows, by part
    scale: str
    schema: Schema
    model: Model
    participation: Participation
    seed: int
    rounds: int
    truth: Arrays  # of generated data
    fingerprint: str  # of the data
    warnings: list[str]
    missing: pd.DataFrame | None  # empty cells, by client and column
    imputed: bool  # whether any of them are filled in
    state_bytes: int = 0  # that all clients remember between rounds
    state_on_disk: bool = False

    def ask(self, request: Request, clients: np.ndarray | None = None, round_: int = 0) -> Reply:
        """Ask outside the schedule of participation: by default, all that have training rows."""
        clients = self.channel.everyone[: self.population] if clients is None else clients
        return merge(self.channel.ask_nodes(request, clients, round_))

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
            from fedsim.models.examples import refuse_batch_statistics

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
    """Start the nodes, and agree with them on how rows are encoded."""
    dataset = load_dataset(config.data, config.partition, config.seed)
    make_model = _shared_model(config)
    count = config.strategy.nodes(config.runtime.nodes, dataset.population)
    if count > dataset.population:
        raise InputError(
            f"runtime.nodes={count} is more than the {dataset.population:,} clients. Lower it."
        )
    bounds = np.arange(count + 1) * dataset.population // count
    bounds[-1] = len(dataset.names)
    shares = dataset.shares(bounds.tolist())
    channel = Channel(config.runtime.start(count, shares, config, make_model), bounds)

    describe = Request("node.describe", options={"scale": config.data.scale})
    replies = channel.ask_nodes(describe, channel.everyone)
    descriptions = [from_json_array(reply.sums.pop("description")) for reply in replies]
    schema = statistics.pool(descriptions, dataset.source.target, config.data.scale)
    federation = Federation(
        channel=channel,
        names=dataset.names,
        population=dataset.population,
        sizes=merge(replies).rows,
        scale=config.data.scale,
        schema=schema,
        model=make_model(schema),
        participation=config.participation,
        seed=config.seed,
        rounds=config.rounds,
        truth=dataset.truth,
        fingerprint=dataset.fingerprint(),
        warnings=dataset.warnings,
        missing=dataset.missing,
        imputed=dataset.imputed,
    )
    del dataset  # the nodes have their own copies, and encoding makes another
    total = {"total_rows": int(federation.sizes["train"].sum())}
    encode = Request("node.encode", {"schema": to_json_array(asdict(schema))}, options=total)
    needed = int(federation.ask(encode, channel.everyone)["state_bytes"])
    on_disk = needed > config.runtime.state_mb * 2**20
    return replace(federation, state_bytes=needed, state_on_disk=on_disk)


def _shared_model(config: "Config") -> Callable[[Schema], Model]:
    """A model holds no state, so one serves all the nodes of a process."""
    built: list[Model] = []

    def make_model(schema: Schema) -> Model:
        if not built:
            built.append(config.model.build(schema, config.seed, config.device))
        return built[0]

    return make_model
