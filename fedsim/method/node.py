"""A node: it hosts a range of clients, and adapts Flower's messages to their NumPyClient."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Message

from fedsim.data import public, statistics
from fedsim.data.rows import Rows
from fedsim.data.schema import Schema
from fedsim.method.client import NodeData
from fedsim.privacy.guard import NodeGuard
from fedsim.privacy.plan import Plan
from fedsim.protocol.messages import (
    CHANGED,
    Arrays,
    from_record,
    join_rows,
    pack_reply,
    split_rows,
    to_json_array,
)
from fedsim.protocol.state import ClientStates, DiskStates

if TYPE_CHECKING:
    from fedsim.config.checking import Config


class Node:
    def __init__(self, first: int, parts: dict[str, Rows], config: "Config") -> None:
        self._first, self._parts, self._config = first, parts, config
        self.client = config.make_client()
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
            numbers |= {CHANGED: 1} if self.client.states.changed else {}
        return Message(pack_reply(arrays, numbers), reply_to=message)

    def describe(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        settings = self._config.data
        if settings.public:
            description = public.describe(self._parts, settings)
        else:
            description = statistics.describe(self._parts["train"], settings.scale)
        sizes = {part: rows.sizes for part, rows in self._parts.items()}
        return join_rows({"description": to_json_array(description)}, sizes)

    def encode(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        schema = Schema(**json.loads(options["schema"]))
        self._parts = {part: schema.encode(rows) for part, rows in self._parts.items()}
        self.client.site = NodeData(
            self._first,
            self._parts,
            schema,
            self._config.build_model(schema),
            self._config.seed,
            self._config.participation,
            options["total_rows"],
        )
        each = sum(array.nbytes for array in self.client.initial_state().values())
        return {"state_bytes": np.array(each * len(self._parts["train"].sizes))}

    def begin(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        """Get ready for rounds, from the start or from a checkpoint's rows."""
        client, site = self.client, self.client.site
        clients, vault = len(site.train.sizes), Path(options["vault"]) / f"node{self._first}"
        if options["on_disk"]:
            client.states = DiskStates(client.initial_state(), clients, vault)
        else:
            client.states = ClientStates(client.initial_state(), clients)
        if (plan := json.loads(options["plan"])) is not None:
            fresh, trainable = options["fresh"], site.model.trainable
            client.guard = NodeGuard(Plan(**plan), site.seed, vault, fresh, clients, trainable)
        snapshot = split_rows(arrays)[1]
        if snapshot.keys() != {"id"}:
            client.states.restore(snapshot)
            if client.guard is not None:
                client.guard.spend.restore(snapshot)
        return {}

    def snapshot(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        rows = self.client.states.snapshot()
        if self.client.guard is not None:
            self.client.guard.forget(options["saved_round"])
            rows |= self.client.guard.spend.snapshot()
        return join_rows({}, rows)
