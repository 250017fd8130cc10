"""Reaching the nodes, and agreeing with them on how rows are encoded."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from fedsim.aggregation import masks, secure
from fedsim.aggregation.door import Plain, Query
from fedsim.base.errors import counted
from fedsim.config.config import Config
from fedsim.data.contrasts import with_formula
from fedsim.data.partition import DEALT_AT_RANDOM
from fedsim.data.rows import PARTS
from fedsim.data.schema import Schema
from fedsim.data.statistics import Description, pool_schema
from fedsim.data.tables import cohort
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.sheet import case_warnings
from fedsim.data.tables.weights import Propensity
from fedsim.method.federation import Federation
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import DESCRIPTION, Reply, Request


def connect(config: Config) -> Federation:
    grid, census = config.runtime.open(config)
    channel = Channel(grid, census.bounds, counts_clients=not config.runtime.deployed)
    is_masked = config.runtime.masks_sums()
    aggregator = secure.Secure(channel) if is_masked else Plain(channel)

    def ask(phase: str, **options: Any) -> Reply:
        request = Request(phase, options=options)
        return aggregator.ask(Query(request, channel.everyone, needs_all=True))

    described = ask("node.describe")
    descriptions = told = described[DESCRIPTION]
    vouched: list[str] = []  # the cells that some site has too few people in, and all have enough
    sizes, has_own_sizes = described.rows, config.shows_sizes or not is_masked
    if is_masked:
        levels = {} if config.data.public else secure.all_levels(told)
        totals = ask(masks.COLUMNS, levels=json.dumps(levels), cells=json.dumps(census.cells)).sums
        *rows, warnings, lost = totals[masks.COUNTS].tolist()
        if masks.FLOW in totals and not census.flow:  # a rehearsal has counted them already
            names = cohort.step_names(config.data.steps)
            census.flow = dict(zip(names, totals[masks.FLOW].tolist(), strict=True))
        support = zip(census.cells, totals.get(masks.SUPPORT, ()), strict=True)
        vouched = [cell for cell, total in support if 2 <= total < 2 * (len(census.bounds) - 1)]
        if not has_own_sizes:
            sizes = secure.evened_sizes({part: sizes[part] for part in PARTS}, rows)
        census.warnings += _of_all_sites(warnings, lost, sum(rows))
        if config.data.public:  # it gave only the numbers of rows, which no guarantee covers
            aggregator.phases.remove(masks.COLUMNS)
        else:
            descriptions = [secure.pooled_columns(told, levels, totals)]
            census.imputed = secure.has_gaps(descriptions[0], rows[0])
    schema = pooled_schema(config, descriptions, census.target)
    census.warnings += config.runtime.compare_sites(config, told, descriptions, census.target)
    if config.runtime.deployed:
        census.warnings.extend([w for w in _spelling_warnings(schema) if w not in census.warnings])
    if config.is_release:  # all the others tell of the rows
        census.warnings = [DEALT_AT_RANDOM] if DEALT_AT_RANDOM in census.warnings else []
        census.missing, census.flow = None, {}
    if config.start is not None:
        schema = config.start.encoding_for(schema)
        census.fingerprint += f" from {config.start.checksum}"
    model, total_rows = config.build_model(schema), int(sizes["train"].sum())
    schema = model.schema
    more: dict[str, Any] = {"vouched": json.dumps(vouched)} if vouched else {}
    steps, attackers, clock = config.update_steps, None, None
    if steps.attack is not None:
        attackers = steps.attack.attackers(census.population, config.seed)
        more["population"] = census.population
    if config.speeds is not None:
        trained = sizes["train"][: census.population]
        clock = config.speeds.clock(config.make_client(), trained, config.seed)
    encoded = ask("node.encode", schema=json.dumps(schema.stored()), total_rows=total_rows, **more)
    state_bytes = int(encoded["state_bytes"])
    for stage in steps.stages(model, attackers):
        aggregator = aggregator.with_stage(stage)
    return Federation(
        **vars(census),
        channel=channel,
        aggregator=aggregator,
        sizes=sizes,
        has_own_sizes=has_own_sizes,
        scale=config.data.scale,
        public=bool(config.data.public),
        description=descriptions[0] if config.data.public else {},
        schema=schema,
        model=model,
        participation=config.participation,
        unit=config.strategy.unit,
        seed=config.seed,
        rounds=config.rounds,
        deployed=config.runtime.deployed,
        must_cover=config.must_cover,
        secure=is_masked,
        formula=config.data.parsed_formula,
        has_ordered_target=_has_ordered_target(config, descriptions),
        clock=clock,
        attackers=attackers,
        state_bytes=state_bytes,
        state_on_disk=config.runtime.on_disk(state_bytes),
    )


def _of_all_sites(warnings: int, lost: int, kept: int) -> Iterator[str]:
    """Under secure sums, only the sites know whose these are."""
    if lost:
        yield f"{lost:,} of {lost + kept:,} rows are left out, as they have a missing cell."
    if warnings:
        yield (
            f"The sites have {counted(warnings, 'warning')} about their data. Ask their operators "
            "to look at the nodes' output."
        )


def pooled_schema(config: Config, descriptions: list[Description], target: str) -> Schema:
    is_event = "Surv" in config.data.parts
    allows_empty = config.make_client().declaration.reads_cells  # and so can count missing ones
    schema = pool_schema(descriptions, target, config.data.scale, is_event, allows_empty)
    if isinstance(data := config.data, TableSettings):
        given = {"weight": data.weights, "person": data.person}
        balanced = [*data.weights.balanced] if isinstance(data.weights, Propensity) else None
        carried = [name for name, column in given.items() if column] or None
        schema = replace(schema, carried=carried, balanced=balanced)
    if formula := config.data.parsed_formula:
        return with_formula(schema, formula, config.data.scale == "standard")
    return schema


def _has_ordered_target(config: Config, descriptions: list[Description]) -> bool:
    """An order that is only that of the alphabet may be nobody's choice."""
    formula, orders = config.data.parsed_formula, (d["target"].get("order") for d in descriptions)
    return bool(formula and formula.response.levels) or any(any(o.values()) for o in orders if o)


def _spelling_warnings(schema: Schema) -> list[str]:
    """Each site checks only its own levels, and may spell them unlike the others."""
    if schema.vocabulary and all(len(name) == 1 for name in schema.classes or []):
        return []  # the classes are a text's next characters, where `a` is not `A`
    pooled = schema.columns | {schema.target: schema.classes}
    return case_warnings({name: pd.Categorical(levels or []) for name, levels in pooled.items()})
