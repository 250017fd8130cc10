"""The order of a column's levels, whose first is the reference and whose second is modelled.

An order gives each level a place, and levels of one place go by name. Places, unlike a list, still
say where a level belongs when no site has all the levels.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import pandas as pd

from fedsim.base.errors import InputError

Order = dict[str, float]


class Conflict(ValueError):
    """Its text says whose orders can't all hold."""


@dataclass(frozen=True, eq=False)
class _Stored:
    """The name of a Categorical's categories, which pandas keeps through any choice of rows."""

    order: Order


def by_name(levels: Iterable[str]) -> list[str]:
    """By value if all are numbers, and else by spelling."""
    spelled = sorted(levels)
    try:
        return sorted(spelled, key=float)
    except ValueError:
        return spelled


def in_order(levels: Iterable[str], order: Order) -> list[str]:
    """Levels that have no place come last, unless the order is only that of the names."""
    last = max(order.values()) + 1 if any(order.values()) else 0
    return sorted(by_name(levels), key=lambda level: order.get(level, last))


def arranged(values: pd.Categorical, order: Order) -> pd.Categorical:
    """With its categories in that order, which `order_of` gives back."""
    levels = pd.Index(in_order(values.categories, order), dtype=str, name=_Stored(order))
    return pd.Categorical.from_codes(values.reorder_categories(levels).codes, levels)


def order_of(values: pd.Categorical) -> Order:
    stored = values.categories.name
    return stored.order if isinstance(stored, _Stored) else {}


def merged(orders: dict[str, Order]) -> Order:
    """The order that keeps all of these, which are by whose they are."""
    places: Order = {}
    for order in orders.values():
        places |= {level: max(place, places.get(level, place)) for level, place in order.items()}
    names, usual = by_name(places), in_order(places, places)
    steps = {
        step: owner
        for owner, order in orders.items()
        for step in pairwise(sorted(filter(order.__contains__, names), key=order.__getitem__))
    }
    graph = TopologicalSorter[str](dict.fromkeys(usual, ()))
    for first, second in steps:
        graph.add(second, first)
    try:
        graph.prepare()
    except CycleError as error:
        cycle = [f"{steps[a, b]} has {a} before {b}" for a, b in pairwise(error.args[1])]
        raise Conflict("; ".join(cycle)) from None
    ready, chain = set[str](), list[str]()
    while graph.is_active():
        ready.update(graph.get_ready())
        chain.append(next(filter(ready.__contains__, usual)))
        ready.remove(chain[-1])
        graph.done(chain[-1])
    return places if chain == usual else {level: place for place, level in enumerate(chain)}


def agreed(name: str, orders: dict[str, Order], is_target: bool) -> tuple[Order, list[str]]:
    """With warnings. A term names its level whatever the order, but a target's sets every sign."""
    try:
        return merged(orders), []
    except Conflict as conflict:
        problem = f"The levels of {name} are stored in different orders: {conflict}."
    if is_target:
        raise InputError(
            f"{problem} Name the class to model in data.positive=[...], or save one order "
            "everywhere; data.level_order=sorted goes by spelling."
        )
    return {}, [
        f"{problem} They go by spelling instead, so check that they mean the same everywhere. "
        "Save one order, or choose the reference level with relevel() in data.formula."
    ]


def pooled(columns: list[dict[str, Any]]) -> Order:
    """Of the nodes' descriptions of one column. `site_warnings` tells of a conflict."""
    try:
        return merged({str(n): column.get("order", {}) for n, column in enumerate(columns)})
    except Conflict:
        return {}


def site_warnings(descriptions: dict[str, dict[str, Any]], target: str) -> list[str]:
    """Of the sites' descriptions by their names, or of their outlines under secure sums."""
    tables = {
        f"site {site}": each.get("columns", {}) | {target: each["target"]}
        for site, each in descriptions.items()
    }
    warnings = []
    for name in next(iter(tables.values())):
        orders = {site: table[name].get("order", {}) for site, table in tables.items()}
        warnings += agreed(name, orders, is_target=name == target)[1]
    return warnings
