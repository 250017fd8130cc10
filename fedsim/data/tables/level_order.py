"""The order of a column's levels, whose first is the reference and whose second is modelled.

An order gives each level a place, and levels of one place go by name. Places, unlike a list, still
say where a level belongs when no site has all the levels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import to_number
from fedsim.data.tables.sheet import Sheet, label_differences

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


# -- The order of levels that a column's files store: as labelled codes, or as a list.


@dataclass(frozen=True, kw_only=True)
class StoredOrder:
    sheets: list[Sheet]
    name: str
    spelled: Callable[[str], str]  # a stored value, as the column's levels are
    is_labelled: bool
    is_target: bool
    public: list[str] | None  # the levels as data.public lists them
    whole: bool  # false at a site

    def arrange(self, values: pd.Categorical) -> tuple[pd.Categorical, list[str]]:
        """With warnings."""
        certain: dict[str, Order] = {}
        doubtful: dict[str, Order] = {}
        for sheet in self.sheets:
            if stored := self._order(sheet):
                present = {level: stored[level] for level in values.categories if level in stored}
                (doubtful if self._is_in_doubt(sheet) else certain)[sheet.file] = present
        if certain:
            is_needed = self.is_target and self.public is None
            order, warnings = agreed(self.name, certain, is_needed)
        else:
            order, warnings = self._despite_doubt(doubtful)
        warnings = warnings or self._label_warnings(values)
        if self.public is not None:
            return self._as_listed(values, order, self.public) if certain else (values, [])
        return (arranged(values, order) if order else values), warnings

    def _order(self, sheet: Sheet) -> Order:
        order: Order = {}
        if self.is_labelled and (own := sheet.labels(self.name)):
            codes = dict.fromkeys([*own, *sheet.spelled_values(self.name)])
            if sheet.column(self.name).dtype.kind in "fiu":  # Stata also labels .a to .z
                places = {c: number for c in codes if (number := to_number(c)) is not None}
            else:
                places = {code: place for place, code in enumerate(sorted(own))}
            order = {self.spelled(own.get(code, code)): place for code, place in places.items()}
        elif listing := sheet.listing(self.name):
            order = {self.spelled(level): place for place, level in enumerate(listing.levels)}
        # A sorted list may have been made from the rows, and its gaps would tell of absent ones.
        is_sorted = in_order(order, order) == by_name(order)
        return dict.fromkeys(order, 0) if is_sorted else order

    def _is_in_doubt(self, sheet: Sheet) -> bool:
        """Whether the list may only say which values came first.

        That would tell of a site's first rows, and so would a verdict that looked at them. A
        public list stands for the file's, and so needs no verdict.
        """
        listing = sheet.listing(self.name)
        if listing is None or listing.is_declared:
            return False
        if not self.whole:
            return True
        return self.public is None and listing.levels == sheet.spelled_values(self.name)

    def _despite_doubt(self, orders: dict[str, Order]) -> tuple[Order, list[str]]:
        if not orders:
            return {}, []
        problem = (
            f"{listed(orders)}: the levels of {self.name} aren't marked as ordered, and may just "
            "be listed as they first occur."
        )
        fix = "Save the column as an ordered factor, or set data.level_order=sorted."
        if not self.whole:
            return {}, [f"{problem} A site doesn't use such an order. {fix}"]
        try:
            order = merged(orders)
        except Conflict:  # as lists by first occurrence do
            return {}, [f"{problem} The lists differ, so the levels go by spelling. {fix}"]
        if not any(order.values()):
            return {}, []
        levels = listed(in_order(order, order))
        return order, [f"{problem} That order is kept: {levels}. {fix}"]

    def _label_warnings(self, values: pd.Categorical) -> list[str]:
        for _, texts, said in label_differences(self.sheets if self.is_labelled else [], self.name):
            if all(self.spelled(text) in values.categories for text in texts):
                fix = f"If the codes mean the same, data.as_written=[{self.name}] goes by them."
                return [f"{said} Each file's own labels are taken. {fix}"]
        return []

    def _as_listed(
        self, values: pd.Categorical, order: Order, public: list[str]
    ) -> tuple[pd.Categorical, list[str]]:
        """A file's own list may have been made from its rows, so the public one stands for it."""
        places: Order = {self.spelled(level): place for place, level in enumerate(public)}
        stored, used = (in_order(values.categories, each) for each in (order, places))
        warnings = []
        if used and used[0] != stored[0]:
            warnings.append(
                f"The first level of {self.name} is {used[0]}, as in data.public, and not the "
                f"file's {stored[0]}. List the levels in the file's order to keep that."
            )
        return arranged(values, places), warnings
