"""A node: it hosts a range of clients, and adapts Flower's messages to their NumPyClient."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, Message

from fedsim.aggregation.door import Stage
from fedsim.aggregation.private import Protection
from fedsim.aggregation.updates import UpdateSteps
from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.data import public, statistics
from fedsim.data.formula.design import is_extra
from fedsim.data.rows import Rows, spans
from fedsim.data.schema import Schema, log_probabilities
from fedsim.data.source import DataSettings
from fedsim.method import own_draws
from fedsim.method.client import Client, build_door
from fedsim.method.declaration import is_built_in
from fedsim.method.node_data import NodeData, RowBatches
from fedsim.models.model import Model
from fedsim.participation import Participation
from fedsim.privacy.mechanism import Mechanism, Spend
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import SCALES, SCORES
from fedsim.protocol.messages import (
    CHANGED,
    DESCRIPTION,
    NODE,
    Reply,
    Request,
    from_json_array,
    from_record,
    is_for_node,
    join_rows,
    merge,
    pack_reply,
    split_rows,
    to_json_array,
)
from fedsim.protocol.state import ClientStates, Cohort, DiskStates
from fedsim.stats.families import Response

# -- The node's half of the statistics that fedsim itself asks for in a private run.
#
#     scales   for each bounded column, with u in [−1, 1]: (1, u, 2u² − 1), or zeros if missing
#     scores   whether a row's class is right, and the bin of its odds; or its capped squared error
#
# Where clients are the units, each gives the mean over its rows.

ODDS_BINS = 10  # for each class


class PrivateEvaluation(Client):
    """It answers beside the method's client, for the same rows and through the same door."""

    def __init__(self, client: Client, cells: Rows | None) -> None:
        """`cells` are the training rows as they were read."""
        self._client, self._cells = client, cells
        self.site, self.states = client.site, client.states

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        with np.errstate(over="ignore", invalid="ignore"):  # the clip zeroes what isn't finite
            return merge(self._chunks(request, cohort))

    def _chunks(self, request: Request, cohort: Cohort) -> Iterator[Reply]:
        site = self.site
        # As in training, code that isn't fedsim's own sees one unit at a time.
        apart = site.door.protects and not (site.keeps_units_apart and is_built_in(self._client))
        measure = self._scales if request.phase == SCALES else self._scores
        step = 1 if apart else len(cohort)
        for part in (slice(first, first + step) for first in range(0, len(cohort), step)):
            own = replace(request, rows={name: rows[part] for name, rows in request.rows.items()})
            terms, sizes = measure(own, cohort[part], apart)
            units = cohort[part]
            if self._client.unit == "client" or not sizes.any():
                terms = {name: _means(values, sizes) for name, values in terms.items()}
            else:
                owners = units[np.repeat(np.arange(len(units)), sizes)]
                units = replace(owners, starts=spans(units.starts, sizes))
            yield site.door.each(request, Reply(terms=terms), units)

    def _scales(self, request: Request, cohort: Cohort, apart: bool) -> tuple[Arrays, np.ndarray]:
        assert self._cells is not None
        cells, low, high = self._cells, request["low"], request["high"]
        chosen = np.isin(cells.owners, cohort.index)
        names = from_json_array(request["names"])
        values = np.column_stack([cells.y if name is None else cells.x[name] for name in names])
        present = ~np.isnan(values[chosen])
        u = np.clip((2 * values[chosen] - low - high) / (high - low), -1, 1)
        moments = np.stack([np.ones_like(u), u, 2 * u**2 - 1], axis=1)
        return {"moments": np.where(present[:, None], moments, 0)}, cohort.sizes

    def _scores(self, request: Request, cohort: Cohort, apart: bool) -> tuple[Arrays, np.ndarray]:
        rows = self.site.parts[request.options["part"]].of(cohort.index)
        response = Response.marked(self.site.schema, request.arrays)
        linear = self._outputs(request, cohort, rows, apart)
        outputs, y = response.outputs(linear, response.offset(rows)), response.target(rows.y)
        scores = response.task.scores(outputs, y)
        if "mse" in scores:
            capped = np.fmin(scores["mse"] / request.options["cap"], 1)
            return {"error": capped[:, None] - 0.5}, rows.sizes
        terms = {"right": np.nan_to_num(scores["accuracy"])[:, None] - 0.5}
        if "odds" in request.options["statistics"].split():
            chance = np.nan_to_num(np.exp(log_probabilities(outputs)[:, 1]))
            bins = np.minimum((chance * ODDS_BINS).astype(int), ODDS_BINS - 1) + ODDS_BINS * y
            terms["odds"] = np.eye(2 * ODDS_BINS)[bins]
        return terms, rows.sizes

    def _outputs(self, request: Request, cohort: Cohort, rows: Rows, apart: bool) -> np.ndarray:
        model, shared = self.site.model, request["parameters"]
        if not len(rows.y):
            return np.zeros((0, model.schema.outputs))
        by_row = self._client.unit == "example"
        # A client's own model comes from all its rows, so one row could move the others' scores.
        own = None if by_row else self._client._own_parameters(request, cohort)
        if not apart:
            if own is None:
                return model.outputs(shared, rows.x)
            return model.own_outputs(own, rows.x, rows.sizes)
        outputs = []
        for x in (rows.x[row : row + 1] for row in range(len(rows.x))) if by_row else [rows.x]:
            if not self.site.keeps_units_apart:
                model.network.forget(strict=True)
            outputs.append(model.outputs(shared if own is None else own[0], x))
        return np.concatenate(outputs)


def _means(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of each client's rows; zero for one that has none."""
    totals = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(totals, np.repeat(np.arange(len(sizes)), sizes), values)
    return (totals.T / np.maximum(sizes, 1)).T


# -- The node.


class Node:
    def __init__(
        self,
        client: Client,
        first: int,
        parts: dict[str, Rows],
        *,
        data: DataSettings,
        build_model: Callable[[Schema], Model],
        participation: Participation,
        seed: int,
        update_steps: UpdateSteps,
    ) -> None:
        self._update_steps = update_steps
        self._attackers: np.ndarray | None = None
        self.client, self._first, self._parts = client, first, parts
        self._data, self._build_model = data, build_model
        self._participation, self._seed = participation, seed
        self._private: Protection | None = None
        self._unencoded: dict[str, Rows] = {}  # kept while the scales may still be learnt
        client.states = ClientStates({}, 0)

    def handle(self, message: Message) -> Message:
        config: dict[str, Any] = dict(message.content["config"])
        # Not by `array_records`, whose reference cycle would keep the arrays until a collection.
        arrays = from_record(cast(ArrayRecord, message.content["arrays"]))
        self.client.states.begin(config.get("request", 0), config.get("accepted", -1))
        numbers: dict[str, Any] = {}
        if is_for_node(config["phase"]):
            arrays = getattr(self, config["phase"].removeprefix(NODE))(arrays, config)
        else:
            config["names"] = " ".join(arrays)
            is_evaluation = config["phase"] in (SCALES, SCORES)
            client = (
                PrivateEvaluation(self.client, self._unencoded.get("train"))
                if is_evaluation
                else self.client
            )
            results, count, numbers = client.fit(list(arrays.values()), config)
            arrays = dict(zip(str(numbers.pop("names")).split(), results, strict=True))
            numbers["num-examples"] = count
            numbers |= {CHANGED: 1} if self.client.states.changed else {}
        return Message(pack_reply(arrays, numbers), reply_to=message)

    def describe(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        parts = self._parts
        if self._data.parts:  # its least and greatest would be some row's time
            inputs = [name for name in parts["train"].x if not is_extra(name)]
            parts = {part: replace(rows, x=rows.x[inputs]) for part, rows in parts.items()}
        description = (public if self._data.public else statistics).describe(parts, self._data)
        sizes = {part: rows.sizes for part, rows in self._parts.items()}
        return join_rows({DESCRIPTION: to_json_array(description)}, sizes)

    def encode(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        schema, self._total_rows = Schema(**json.loads(options["schema"])), options["total_rows"]
        cells = self._parts["train"] if self.client.declaration.reads_cells else None
        if self._data.has_bounds and (schema.columns or schema.design):
            self._unencoded = self._parts
        if (attack := self._update_steps.attack) is not None:
            self._attackers = attack.attackers(options["population"], self._seed)
        self._parts = self._encoded(self._parts, schema)
        self.client.site = NodeData(
            first=self._first,
            parts=self._parts,
            cells=cells,
            schema=schema,
            model=self._build_model(schema),
            seed=self._seed,
            transform=self._data.find_transform(),
        )
        each = sum(array.nbytes for array in self.initial_state().values())
        return {"state_bytes": np.array(each * len(self._parts["train"].sizes))}

    def _encoded(self, parts: dict[str, Rows], schema: Schema) -> dict[str, Rows]:
        parts = {part: schema.encode(rows) for part, rows in parts.items()}
        if (attack := self._update_steps.attack) is not None and self._attackers is not None:
            ids = self._first + np.arange(len(parts["train"].sizes))
            parts["train"] = attack.poisoned(parts["train"], np.isin(ids, self._attackers), schema)
        return parts

    def initial_state(self) -> Arrays:
        """Of one client: the method's, and the stages'."""
        client = self.client
        own = {name: np.asarray(value) for name, value in client.initial_state().items()}
        return own | self._update_steps.initial_state(client.site.model)

    def begin(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        """Get ready for rounds, from the start or from a checkpoint's rows."""
        with own_draws.of_client(self.client.site, "initial state"):
            initial = self.initial_state()
        clients = len(self._parts["train"].sizes)
        secrets_folder = Path(options["secrets_folder"]) / f"node{self._first}"
        states = (
            ClientStates if not options["on_disk"] else partial(DiskStates, folder=secrets_folder)
        )
        private = None
        if (stored := json.loads(options["plan"])) is not None:
            plan = Plan.from_stored(stored)
            mechanism = Mechanism(
                plan, self._seed, secrets_folder, options["fresh"], options.get("shares", 1)
            )
            private = Protection(mechanism, Spend.of_clients(plan, clients))
        self.start(states(initial, clients), private, options)
        snapshot = split_rows(arrays)[1]
        if snapshot.keys() != {"id"}:
            self.client.states.restore(snapshot)
            if private is not None:
                private.spend.restore(snapshot)
        return {}

    def rescale(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        site = self.client.site
        site.schema = site.model.schema = replace(site.schema, **json.loads(options["scales"]))
        site.parts = self._encoded(self._unencoded, site.schema)
        self._parts, self._unencoded = site.parts, {}
        return {}

    def snapshot(self, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        rows = self.client.states.snapshot()
        if self._private is not None:
            self._private.mechanism.forget(options["saved_round"])
            rows |= self._private.spend.snapshot()
        return join_rows({}, rows)

    def start(
        self,
        states: ClientStates,
        private: Protection | None,
        options: dict[str, Any],
        *stages: Stage,
    ) -> None:
        """`options` are those of the request to begin, and `stages` are a site's own."""
        client, site = self.client, self.client.site
        client.states, self._private, site.rounds = states, private, int(options["rounds"])
        chosen = self._update_steps.stages(site.model, self._attackers)
        site.door = build_door(client, private, self._total_rows, *chosen, *stages)
        site.private = private is not None
        vars(client).pop("trainer", None)  # one made so far doesn't know of the plan
        if client.unit == "example":
            site.batches = self._batches(
                private.mechanism if private else None, options["declared"].split()
            )

    def _batches(self, mechanism: Mechanism | None, declared: Collection[str]) -> RowBatches:
        sizes, spend, sampling = self._parts["train"].sizes, None, self._participation
        keyed: randomness.Keyed = partial(randomness.generator, self._seed)
        if mechanism is not None:
            plan = mechanism.plan
            keyed = mechanism.secret if plan.secret_cohorts else keyed
            sampling = plan.sampling(sampling)
            declared = {each.phase for each in plan.statistics} - {SCALES, SCORES}
            spend = Spend(plan, int(sizes.sum()))
        schedules = [
            sampling.schedule(size, self._total_rows, randomness.within(keyed, client))
            for client, size in enumerate(sizes.tolist(), self._first)
        ]
        return RowBatches(sizes, schedules, declared, spend)
