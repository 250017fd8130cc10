"""Any of Flower's own strategies, unchanged: it samples the nodes, and each node is one client."""

import gc
import inspect
import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.base.errors import InputError
from fedsim.base.settings import arguments, locate
from fedsim.method.strategy import Strategy
from fedsim.participation import All
from fedsim.protocol.messages import Arrays, Reply, from_record, to_record


@dataclass(kw_only=True)
class Stock(Strategy):
    stock: str
    options: dict[str, Any]

    resumable = False  # Flower's strategies keep their state to themselves

    def __post_init__(self) -> None:
        with _quiet():
            self._inner = _build(self.stock, self.options)

    def nodes(self, configured: int, population: int) -> int:
        return population

    def check(self) -> None:
        federation = self.federation
        if federation.participation != All(dropout=0):
            raise InputError(
                "strategy=flower does its own sampling. "
                "Use participation=all, and for example strategy.options.fraction_train=0.1."
            )
        for key in ("min_train_nodes", "min_available_nodes"):
            # Flower would wait for the missing nodes for ever.
            if getattr(self._inner, key, 0) > federation.population:
                raise InputError(
                    f"strategy.options.{key} is more than the {federation.population:,} clients."
                    " Lower it."
                )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state = from_record(arrays)
        config = ConfigRecord({"phase": "train", "server-round": server_round})
        with _quiet(), self._keyed("sampling", server_round):
            return list(self._inner.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        answered = [reply for reply in replies if not reply.has_error()]
        self.federation.channel.bytes_sent += len(answered) * self._state["parameters"].nbytes
        finite = [r for r in answered if not r.content["metrics"].get("non_finite")]
        with _quiet(), _cheap_collections(), self._keyed("aggregation", server_round):
            arrays, metrics = self._inner.aggregate_train(server_round, finite)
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
def _quiet() -> Iterator[None]:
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


def _build(name: str, options: dict[str, Any]) -> FlowerStrategy:
    kind = locate(name if "." in name else f"flwr.serverapp.strategy.{name}", "strategy.stock")
    if not (isinstance(kind, type) and issubclass(kind, FlowerStrategy)) or inspect.isabstract(
        kind
    ):
        raise InputError(f"strategy.stock={name} is not a flwr.serverapp.strategy.Strategy.")
    if name.rpartition(".")[2].startswith(("DifferentialPrivacy", "FedXgb")):
        raise InputError(
            f"strategy.stock={name} is not supported: it needs a client that fedsim doesn't have, "
            "or would claim a privacy that fedsim can't account for."
        )
    try:
        return kind(**arguments("strategy.options", options, kind)[0])
    except ValueError as error:
        raise InputError(str(error)) from None
