"""The order of levels that a column's files store: as labelled codes, or as a list."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from fedsim.base.errors import listed
from fedsim.data import level_order
from fedsim.data.level_order import Order
from fedsim.data.readers import labels
from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import spell, to_number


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
            order, warnings = level_order.agreed(self.name, certain, is_needed)
        else:
            order, warnings = self._despite_doubt(doubtful)
        warnings = warnings or self._label_warnings(values)
        if self.public is not None:
            return self._as_listed(values, order, self.public) if certain else (values, [])
        return (level_order.arranged(values, order) if order else values), warnings

    def _order(self, sheet: Sheet) -> Order:
        order: Order = {}
        if self.is_labelled and (own := sheet.labels(self.name)):
            unlabelled = map(spell, distinct(sheet.column(self.name))[1])
            codes = dict.fromkeys([*own, *unlabelled])
            if sheet.column(self.name).dtype.kind in "fiu":  # Stata also labels .a to .z
                places = {c: number for c in codes if (number := to_number(c)) is not None}
            else:
                places = {code: place for place, code in enumerate(sorted(own))}
            order = {self.spelled(own.get(code, code)): place for code, place in places.items()}
        elif listing := sheet.listing(self.name):
            order = {self.spelled(level): place for place, level in enumerate(listing.levels)}
        # A sorted list may have been made from the rows, and its gaps would tell of absent ones.
        is_sorted = level_order.in_order(order, order) == level_order.by_name(order)
        return dict.fromkeys(order, 0) if is_sorted else order

    def _is_in_doubt(self, sheet: Sheet) -> bool:
        """Whether the list may only say which values came first.

        That would tell of a site's first rows, and so would a verdict that looked at them.
        """
        listing = sheet.listing(self.name)
        if listing is None or listing.is_declared:
            return False
        return not self.whole or listing.levels == [
            *map(spell, distinct(sheet.column(self.name))[1])
        ]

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
            order = level_order.merged(orders)
        except level_order.Conflict:  # as lists by first occurrence do
            return {}, [f"{problem} The lists differ, so the levels go by spelling. {fix}"]
        if not any(order.values()):
            return {}, []
        levels = listed(level_order.in_order(order, order))
        return order, [f"{problem} That order is kept: {levels}. {fix}"]

    def _label_warnings(self, values: pd.Categorical) -> list[str]:
        for _, texts, said in labels.differences(
            self.sheets if self.is_labelled else [], self.name
        ):
            if all(self.spelled(text) in values.categories for text in texts):
                fix = f"If the codes mean the same, data.as_written=[{self.name}] goes by them."
                return [f"{said} Each file's own labels are taken. {fix}"]
        return []

    def _as_listed(
        self, values: pd.Categorical, order: Order, public: list[str]
    ) -> tuple[pd.Categorical, list[str]]:
        """A file's own list may have been made from its rows, so the public one stands for it."""
        places: Order = {self.spelled(level): place for place, level in enumerate(public)}
        stored, used = (level_order.in_order(values.categories, each) for each in (order, places))
        warnings = [
            f"The first level of {self.name} is {first}, as in data.public, and not the file's "
            f"{stored[0]}. List the levels in the file's order to keep that."
            for first in used[:1]
            if first != stored[0]
        ]
        return level_order.arranged(values, places), warnings
