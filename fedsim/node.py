"""A node: it hosts a range of clients, and adapts Flower's messages to their NumPyClient."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict

from fedsim.client import Client, Site
from fedsim.data import statistics
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.messages import (
    Arrays,
    from_json_array,
    from_record,
    join_rows,
    split_rows,
    to_json_array,
    to_record,
)
from fedsim.models.model import Model
from fedsim.state import ClientStates


class Node:
    def __init__(
        self,
        first: int,
        parts: dict[str, Rows],
        make_client: Callable[[], Client],
        make_model: Callable[[Schema], Model],
        seed: int,
    ) -> None:
        self._first, self._parts, self._seed = first, parts, seed
        self._make_model = make_model
        self.client = make_client()
        self.client.states = ClientStates({}, 0)

    def handle(self, message: Message) -> Message:
        config: dict[str, Any] = dict(message.content["config"])
        arrays = from_record(message.content.array_records["arrays"])
        self.client.states.begin(config.get("request", 0), config.get("accepted", -1))
        numbers: dict[str, Any] = {}
        if config["phase"].startswith("node."):
            arrays = getattr(self, config["phase"].removeprefix("node."))(arrays, config)
        else:
            config["names"] = " ".join(arrays)
            results, count, numbers = self.client.fit(list(arrays.values()), config)
            arrays = dict(zip(str(numbers.pop("names")).split(), results, strict=True))
            numbers["num-examples"] = count
        content = RecordDict({"arrays": to_record(arrays), "metrics": MetricRecord(numbers)})
        return Message(content, reply_to=message)

    def describe(self, arrays: Arrays, config: dict[str, Any]) -> Arrays:
        description = statistics.describe(self._parts["train"], config["scale"])
        sizes = {part: rows.sizes for part, rows in self._parts.items()}
        return join_rows({"description": to_json_array(description)}, sizes)

    def encode(self, arrays: Arrays, config: dict[str, Any]) -> Arrays:
        schema = Schema(**from_json_array(arrays["schema"]))
        self._parts = {part: schema.encode(rows) for part, rows in self._parts.items()}
        site = Site(self._first, self._parts, schema, self._make_model(schema), self._seed)
        self.client.site = site
        self.client.states = ClientStates(self.client.initial_state(), len(site.train.sizes))
        return {}

    def snapshot(self, arrays: Arrays, config: dict[str, Any]) -> Arrays:
        return join_rows({}, self.client.states.snapshot())

    def restore(self, arrays: Arrays, config: dict[str, Any]) -> Arrays:
        self.client.states.restore(split_rows(arrays)[1])
        return {}
