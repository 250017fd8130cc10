"""The base class of a method's client half."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from flwr.client import NumPyClient

from fedsim.base import randomness
from fedsim.data import scores
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.models.model import Model
from fedsim.participation import Participation
from fedsim.protocol.messages import Arrays, Reply, Request, Scalar, join_rows, merge, split_rows
from fedsim.protocol.state import ClientStates

if TYPE_CHECKING:
    from fedsim.method.batches import RowBatches
    from fedsim.privacy.guard import NodeGuard
    from fedsim.training.trainer import Trainer

COHORT_NUMBERS = 2**23 - 2**10  # in a chunk; as float32, just under what the allocator reuses


@dataclass(frozen=True)
class NodeData:
    """What a node holds for its clients."""

    first: int  # its clients have the numbers from this one on
    parts: dict[str, Rows]
    schema: Schema
    model: Model
    seed: int
    participation: Participation
    total_rows: int  # for training, in the whole federation

    @property
    def train(self) -> Rows:
        return self.parts["train"]


@dataclass(frozen=True)
class Cohort:
    """Clients that are computed together, along the first axis of every array."""

    ids: np.ndarray  # their numbers in the federation
    index: np.ndarray  # their numbers on this node
    starts: np.ndarray  # where their rows begin in `site.train`
    sizes: np.ndarray  # how many training rows they have
    seed: int
    round: int
    states: ClientStates = field(repr=False)

    @cached_property
    def state(self) -> Arrays:
        """What they remember, a row each. It is a copy: return it in a Reply to keep a change."""
        return self.states.read(self.index)

    def old_and_new_state(self) -> tuple[Arrays, Arrays]:
        """Saves copying a large state. Never change the first; fill the second, and return it."""
        return self.states.in_and_out(self.index)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice | np.ndarray) -> "Cohort":
        columns = (self.ids[part], self.index[part], self.starts[part], self.sizes[part])
        return Cohort(*columns, self.seed, self.round, self.states)

    def keys(self, purpose: str) -> np.ndarray:
        """A random 64-bit seed for each client, which no other client or round affects."""
        return randomness.client_keys(self.seed, purpose, self.round, self.ids)


def is_own_code(client: "Client") -> bool:
    return type(client).__module__.startswith("fedsim.clients.")


class Client(NumPyClient):
    """Answers for any number of clients at once.

    A request's phase names the method that answers it, as `phase(request, cohort) -> Reply`.
    A subclass is a dataclass, whose fields are its keys in the `strategy` config.
    """

    site: NodeData
    states: ClientStates
    guard: "NodeGuard | None" = None
    unit: ClassVar[str] = "client"  # as the strategy's
    # The trainer needs it. Without it a cohort is a run of neighbours, which is faster to read.
    largest_first: ClassVar[bool] = True
    # Whether replies have `rows`, scores aside. A site that forbids them then refuses at the start.
    sends_rows: ClassVar[bool] = False

    def initial_state(self) -> Arrays:
        """What each client remembers between rounds, as it starts."""
        return {}

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray | None:
        """Each client's own parameters, for a method that has them."""
        return request.rows.get("personal")

    def numbers_per_client(self, request: Request) -> int:
        """About how much memory a client takes while it is computed. It sizes the chunks."""
        return self.site.model.size

    @property
    def private(self) -> bool:
        return self.guard is not None

    @cached_property
    def trainer(self) -> "Trainer":
        from fedsim.training.trainer import Trainer

        protects = self.guard is not None and self.guard.plan.noise_source == "entropy"
        return Trainer(self.site.model.network, self.site.train, protects)

    def score(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.site.parts[request.options["part"]].of(cohort.index)
        own = self._own_parameters(request, cohort)
        if own is None:
            outputs = self.site.model.outputs(request["parameters"], rows.x)
        else:
            outputs = self.site.model.own_outputs(own, rows.x, rows.sizes)
        detailed = request.options["detailed"]
        return scores.measure(outputs, rows.y, rows.sizes, self.site.schema, detailed)

    def export(self, request: Request, cohort: Cohort) -> Reply:
        own = self._own_parameters(request, cohort)
        return Reply(rows={} if own is None else {"personal": own})

    def fit(
        self, parameters: list[np.ndarray], config: dict[str, Scalar]
    ) -> tuple[list[np.ndarray], int, dict[str, Scalar]]:
        """Flower's entry point, for every phase. The arrays' names travel in `names`."""
        options: dict[str, Any] = dict(config)
        arrays, rows = split_rows(dict(zip(options.pop("names").split(), parameters, strict=True)))
        train = self.site.train
        # A stock Flower strategy names no clients: it means the node's own.
        ids = rows.pop("id", None)
        index = np.flatnonzero(train.sizes) if ids is None else ids - self.site.first
        columns = (index + self.site.first, index, train.offsets[index], train.sizes[index])
        cohort = Cohort(*columns, self.site.seed, options["server-round"], self.states)
        request = Request(options["phase"], arrays, rows, options)
        training = request.phase == "train"
        reply = self.answer(
            request, self._row_batches.of(cohort) if training and self.unit == "example" else cohort
        )
        if training and self.guard is not None:
            reply = self.guard.release(reply, cohort.round, cohort.index, cohort.ids)

        named = join_rows(reply.sums, reply.rows)
        numbers = {name: float(value) for name, value in named.items() if np.ndim(value) == 0}
        names = [name for name in named if name not in numbers]
        count = int(numbers.pop("num-examples", len(cohort)))
        return [named[name] for name in names], count, {**numbers, "names": " ".join(names)}

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        with np.errstate(over="ignore", invalid="ignore"):  # non-finite values are checked for
            return merge(self._answer_chunks(request, cohort))

    def _answer_chunks(self, request: Request, cohort: Cohort) -> Iterator[Reply]:
        phase = getattr(self, request.phase)
        order = np.argsort(-cohort.sizes, kind="stable") if self.largest_first else None
        step = max(1, COHORT_NUMBERS // self.numbers_per_client(request))
        # No trial proves that code keeps units apart, so where it matters it gets them apart.
        model = self.site.model
        protects = self.guard is not None and self.guard.plan.noise_source == "entropy"
        foreign_model = protects and not model.vetted
        if request.phase == "train" and (foreign_model or (protects and not is_own_code(self))):
            step = 1
        for first in range(0, len(cohort), step):
            if foreign_model:
                model.network.snapshot.restore()
            part = slice(first, first + step) if order is None else order[first : first + step]
            chunk = cohort[part]
            rows = {name: array[part] for name, array in request.rows.items()}
            reply = phase(replace(request, rows=rows), chunk)
            if reply.state:
                self.states.stage(chunk.index, reply.state)
            if self.guard is not None and request.phase == "train":
                reply = Reply(self.guard.bound(reply, len(chunk)))
            elif reply.updates is not None:
                reply.sums["update"] = reply.updates.sum(axis=0)
            yield Reply(reply.sums, reply.rows, clients=chunk.ids)

    @cached_property
    def _row_batches(self) -> "RowBatches":
        from fedsim.method.batches import RowBatches

        return RowBatches(self.site, self.guard)

    def _own_parameters(self, request: Request, cohort: Cohort) -> np.ndarray | None:
        own = self.personal(request, cohort)
        if own is None:
            return None
        return np.where(cohort.sizes[:, None] > 0, own, request["parameters"])
