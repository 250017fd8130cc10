"""Running one of Flower's own strategies, which samples the nodes and reads each reply itself."""

import gc
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvgM, QFedAvg
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from flwr.serverapp.strategy.fedopt import FedOpt

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, from_record, to_record

STRATEGY_KEYS = "strategy-keys"  # the option that lists what the strategy put in the config


class FlowerAdapter(Strategy):
    """A reply that isn't finite is left out, and counted."""

    _adapted: FlowerStrategy
    _train_config: ConfigRecord  # one for all rounds, as in Flower, so that a decay adds up

    resumable = False  # Flower's strategies keep their state to themselves

    def nodes(self, configured: int, population: int) -> int:
        return population

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state = from_record(arrays)
        config = self._train_config
        config.update({"phase": "train", "server-round": server_round})
        with quiet(), self._keyed("sampling", server_round):
            messages = list(self._adapted.configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content = _for_node(message.content, server_round)
        self.federation.channel.bytes_received += len(messages) * self._state["parameters"].nbytes
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        answered = [reply for reply in replies if not reply.has_error()]
        self.federation.channel.bytes_sent += len(answered) * self._state["parameters"].nbytes
        finite = [r for r in answered if not r.content["metrics"].get("non_finite")]
        with quiet(), _cheap_collections(), self._keyed("aggregation", server_round):
            arrays, metrics = self._adapted.aggregate_train(server_round, finite)
        state = self.update(self._state, Reply(from_record(arrays) if arrays else {}))
        state["parameters"] = self._with_sound_buffers(state["parameters"], finite)
        counts = {"clients": len(answered), "dropped": 0, "non_finite": len(answered) - len(finite)}
        return to_record(state), MetricRecord({**(metrics or {}), **counts})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        # Some strategies hand back float64.
        return {name: reply.sums.get(name, old).astype(old.dtype) for name, old in state.items()}

    def _keyed(self, purpose: str, round_: int) -> AbstractContextManager[None]:
        return randomness.global_seed(int(self.federation.rng(purpose, round_).integers(2**32)))

    def _with_sound_buffers(self, parameters: np.ndarray, replies: list[Message]) -> np.ndarray:
        """A server's momentum or rate could turn a variance negative, so it leaves buffers out."""
        first, contents = self.federation.model.trainable, [reply.content for reply in replies]
        if first == len(parameters) or not replies:
            return parameters
        sent = np.array(
            [from_record(c.array_records["arrays"])["parameters"][first:] for c in contents]
        )
        slack = 1e-5 * np.abs(sent).max(axis=0)
        merged = parameters[first:]
        inside = np.abs(merged - merged.clip(sent.min(0), sent.max(0))) <= slack
        if inside.all() and not isinstance(self._adapted, FedAvgM | FedOpt | QFedAvg):
            return parameters  # a mean or a median, as the strategy means it
        weights = np.array([c["metrics"]["num-examples"] for c in contents], float)
        mean = np.average(sent, axis=0, weights=weights).astype(parameters.dtype)
        return np.concatenate([parameters[:first], mean])


def _for_node(content: RecordDict, round_: int) -> RecordDict:
    """A strategy may have made a config of its own, without the keys that a node needs."""
    if "arrays" not in content or content.keys() - {"arrays", "config"}:
        raise InputError(
            f"The strategy sends the records {listed(content)}, but fedsim's clients read only "
            "arrays and config. Use those names, or run the whole app with `fedsim flower`."
        )
    needed: dict[str, Any] = {"phase": "train", "server-round": round_}
    sent: dict[str, Any] = dict(content.config_records.get("config", {}))
    config = needed | sent | {STRATEGY_KEYS: [key for key in sent if key not in needed]}
    return RecordDict({"arrays": content["arrays"], "config": ConfigRecord(config)})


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
