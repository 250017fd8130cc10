"""Sites that code a column in different ways, so that one condition would mean several things."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import name_key, to_number

RECODE = "Their operators can make them agree with `recode`, under `columns` in site.yaml."
TRUTHS = [{"0", "1"}, {"false", "true"}, {"no", "yes"}, {"n", "y"}]
AS_NUMBERS = {"False": "0", "True": "1"}  # as a condition reads them


@dataclass(frozen=True)
class Coding:
    """Of one column at one site."""

    levels: list[str]  # as it publishes them
    texts: list[str]  # those that the run compares the column with
    numbers: list[str]  # likewise

    @property
    def found(self) -> set[str]:
        as_numbers = {AS_NUMBERS.get(each, each) for each in self.levels}
        return {*self.texts} & {*self.levels} | {*self.numbers} & as_numbers

    @property
    def is_truth(self) -> bool:
        return any({*map(name_key, self.levels)} <= pair for pair in TRUTHS)

    @property
    def is_numbers(self) -> bool:
        return None not in map(to_number, self.levels)


def check_codes(outlines: dict[str, Any], only_compared: bool) -> list[str]:
    """Warnings, unless the codes surely differ. A cohort's table shows the other columns' codes."""
    columns: dict[str, dict[str, Coding]] = {}
    for site, outline in outlines.items():
        for name, coding in outline.get("codes", {}).items():
            if coding["texts"] or coding["numbers"] or not only_compared:
                columns.setdefault(name, {})[site] = Coding(**coding)
    return [
        warning
        for name, codings in columns.items()
        for warning in _check_column(name, codings, len(codings) == len(outlines))
    ]


def _check_column(name: str, codings: dict[str, Coding], is_everywhere: bool) -> list[str]:
    holders: dict[str, list[str]] = {}
    for site, coding in codings.items():
        holders.setdefault(listed(coding.levels, 8), []).append(site)
    said = f"{name} has " + "; ".join(f"{own} at {listed(at)}" for own, at in holders.items())
    first, found = next(iter(codings.values())), {v for c in codings.values() for v in c.found}
    is_compared, is_doubtful = bool(first.texts or first.numbers), False
    for one, other in combinations({tuple(c.levels): c for c in codings.values()}.values(), 2):
        are_apart = {*one.levels}.isdisjoint(other.levels)
        if are_apart and not (one.found and other.found):
            are_truths = one.is_truth and other.is_truth and len(one.levels + other.levels) > 2
            is_missed = bool(one.found or other.found)
            if are_truths or (is_missed and one.is_numbers != other.is_numbers):
                raise InputError(f"The sites' codes differ: {said}. {RECODE}")
            is_doubtful |= is_missed
        are_pairs = one.is_numbers and other.is_numbers and len(one.levels + other.levels) == 4
        is_doubtful |= is_compared and are_pairs and {*one.levels} != {*other.levels}
    if is_everywhere and first.texts and not found:
        raise InputError(f"No site publishes {listed(first.texts)} as a level: {said}. Use those.")
    if is_doubtful:
        return [f"A condition may not mean the same at each site, as {said}. {RECODE}"]
    if is_everywhere and (absent := [text for text in first.texts if text not in found]):
        return [f"No site publishes {listed(absent)} as a level of {name}, so no row matches that."]
    return []
