"""Running one of Flower's own strategies, which samples the nodes and reads each reply itself."""

import gc
import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.base.arrays import Arrays
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, from_record, to_record


class FlowerAdapter(Strategy):
    """A reply that isn't finite is left out, and counted."""

    _adapted: FlowerStrategy

    resumable = False  # Flower's strategies keep their state to themselves

    def nodes(self, configured: int, population: int) -> int:
        return population

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state = from_record(arrays)
        config = ConfigRecord({"phase": "train", "server-round": server_round})
        with quiet(), self._keyed("sampling", server_round):
            return list(self._adapted.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        answered = [reply for reply in replies if not reply.has_error()]
        self.federation.channel.bytes_sent += len(answered) * self._state["parameters"].nbytes
        finite = [r for r in answered if not r.content["metrics"].get("non_finite")]
        with quiet(), _cheap_collections(), self._keyed("aggregation", server_round):
            arrays, metrics = self._adapted.aggregate_train(server_round, finite)
        state = self.update(self._state, Reply(from_record(arrays) if arrays else {}))
        counts = {"clients": len(answered), "dropped": 0, "non_finite": len(answered) - len(finite)}
        return to_record(state), MetricRecord({**(metrics or {}), **counts})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        # Some strategies hand back float64.
        return {name: reply.sums.get(name, old).astype(old.dtype) for name, old in state.items()}

    @contextmanager
    def _keyed(self, purpose: str, round_: int) -> Iterator[None]:
        """Flower draws from the global generators."""
        before = random.getstate(), np.random.get_state()  # noqa: NPY002
        seed = int(self.federation.rng(purpose, round_).integers(2**32))
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])  # noqa: NPY002


@contextmanager
def quiet() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """Some strategies call gc.collect for every reply, which would walk all of torch each time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
