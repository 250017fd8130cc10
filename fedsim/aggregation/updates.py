"""The stages that act on each client's own update: an attack, compression and a robust rule.

Attacks and compression leave buffers alone, where they could make a variance negative.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from fedsim.aggregation.attacks import Attack
from fedsim.aggregation.compression import Compression
from fedsim.aggregation.door import Query, Stage, Step
from fedsim.aggregation.robust import Rule
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.rows import CHUNK
from fedsim.models.model import Model
from fedsim.privacy.settings import TRAIN
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import DOOR, Cohort

WEIGHTS = "update-weights"  # among a reply's rows
NO_UPDATES = (
    "An attack, compression or a robust rule needs each client's own update. Have the client's "
    "`train` return Reply(updates=...), with a row of the model's length for each client."
)


@dataclass(frozen=True, kw_only=True)
class UpdateSteps:
    """What a config has chosen."""

    names: tuple[str, ...] = ()  # of the method's terms that are updates
    attack: Attack | None = None
    compression: Compression | None = None
    rule: Rule | None = None

    @property
    def sends_each(self) -> bool:
        """Whether the server gets each client's update, and not only the nodes' sums."""
        return self.compression is not None or self.rule is not None

    def initial_state(self, model: Model) -> Arrays:
        """For one client: what compression has left out so far."""
        names = self.names if self.compression and self.compression.feedback else ()
        return {DOOR + name: np.zeros(model.trainable, np.float32) for name in names}

    def stages(self, model: Model, attackers: np.ndarray | None) -> Iterator[Stage]:
        if self.attack is not None and attackers is not None:
            yield Attacked(self.names, model, self.attack, attackers)
        if self.sends_each:
            yield Apart(self.names, model, self.compression, self.rule)


@dataclass
class OnUpdates(Stage):
    names: tuple[str, ...]
    model: Model

    takes_updates = True

    def prepare(self, query: Query) -> Query:
        if query.is_round and query.request.phase != TRAIN:
            raise InputError(NO_UPDATES)
        return query

    def _copies(self, reply: Reply, chunk: Cohort) -> Arrays:
        """The method may have put the same arrays in its state."""
        shapes = [(len(chunk), self.model.size), (len(chunk), self.model.trainable)]
        if any(np.shape(reply.terms.get(name, 0)) not in shapes for name in self.names):
            raise InputError(NO_UPDATES)
        return {name: np.array(reply.terms[name], np.float32) for name in self.names}


@dataclass
class Attacked(OnUpdates):
    attack: Attack
    attackers: np.ndarray

    step = Step.ATTACK

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        if request.phase != TRAIN:
            return reply
        forged = self._copies(reply, chunk)
        for name, updates in forged.items():
            trained, keys = updates[:, : self.model.trainable], chunk.keys(f"attack on {name}")
            for row in np.flatnonzero(np.isin(chunk.ids, self.attackers)):
                trained[row] = self.attack.forged(trained[row], int(keys[row]))
        return replace(reply, terms=reply.terms | forged)


@dataclass
class Apart(OnUpdates):
    """Each update travels by itself. The strategy still gets a sum: a rule's center, scaled up."""

    compression: Compression | None
    rule: Rule | None

    step = Step.COMPRESS

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        if request.phase != TRAIN:
            return reply
        sent, state = self._copies(reply, chunk), dict(reply.state)
        finite = np.all([np.isfinite(each).all(axis=1) for each in sent.values()], axis=0)
        weights = finite * (1 if reply.weights is None else reply.weights)
        rows = reply.rows | {WEIGHTS: weights.astype(np.float32)}
        for name, updates in sent.items():
            updates[~finite] = 0
            if self.compression is None:
                rows[f"{name}/whole"] = updates
                continue
            trained, buffers = np.hsplit(updates, [self.model.trainable])
            if self.compression.feedback:
                trained += chunk.states.read(chunk.index, [DOOR + name])[DOOR + name]
            packed = self.compression.pack(trained)
            if self.compression.feedback:
                state[DOOR + name] = trained - self.compression.unpack(packed, trained.shape[1])
            rows |= {f"{name}/{key}": each for key, each in packed.items()}
            rows[f"{name}/buffers"] = buffers
        sums = reply.sums | {"non_finite": reply.sums.get("non_finite", 0) + np.sum(~finite)}
        terms = {name: each for name, each in reply.terms.items() if name not in sent}
        return replace(reply, sums=sums, rows=rows, terms=terms, state=state)

    def open(self, query: Query, reply: Reply) -> Reply:
        if WEIGHTS not in reply.rows:
            return reply
        rows, sums = dict(reply.rows), dict(reply.sums)
        weights = rows.pop(WEIGHTS)
        for name in self.names:
            keys = [key for key in rows if key.startswith(f"{name}/")]
            sums[name] = self._total({key[len(name) + 1 :]: rows.pop(key) for key in keys}, weights)
        return replace(reply, sums=sums, rows=rows)

    def _total(self, packed: Arrays, weights: np.ndarray) -> np.ndarray:
        counted = np.flatnonzero(weights)
        if self.rule is not None and len(counted):
            center = self.rule.center(self._unpacked(packed, counted), weights[counted])
            return (weights.sum() * center).astype(np.float32)
        step = max(1, CHUNK // self.model.size)
        blocks = np.split(counted, range(step, len(counted), step))
        return reduce(np.add, (weights[block] @ self._unpacked(packed, block) for block in blocks))

    def _unpacked(self, packed: Arrays, clients: np.ndarray) -> np.ndarray:
        theirs = {key: rows[clients] for key, rows in packed.items()}
        if self.compression is None:
            return theirs["whole"]
        return np.hstack([self.compression.unpack(theirs, self.model.trainable), theirs["buffers"]])
