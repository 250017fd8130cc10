"""A formula and the methods of inference choose rows for themselves. In a comparison they can't."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedsim.compare.design import Design
from fedsim.config import implied, overrides
from fedsim.config.overrides import as_words
from fedsim.data.formula.terms import parse


def holding_out(design: Design) -> Design:
    """A split that is named holds rows out for any method."""
    first = design.fixed() | next(design.cases())
    if "data.split" in overrides.keys_given(as_words(first)):
        return design
    return replace(design, shared=design.shared | {"data.split": ["rows"]})


def with_formulas_method(design: Design) -> Design:
    """Where no method is named, and a formula has parts that only its own method can fit."""
    if design.methods:
        return design
    trees = [overrides.compose(as_words(design.fixed() | case)) for case in design.cases()]
    formulas = [tree["data"].get("formula") for tree in trees]
    if not any(isinstance(text, str) and parse(text).parts for text in formulas):
        return design
    names = {tree["strategy"].get("name") for tree in trees}
    label = names.pop() if len(names) == 1 else implied.AUTO
    return replace(design, methods={label: {"strategy": [label]}})


def on_same_rows(design: Design) -> Design:
    """If one method takes only the complete rows, all do."""
    treatments = set()
    for tree in _trees(design):
        implied.refuse_imputing(tree)
        treatments.add(tree["data"].get("missing"))
    if "data.missing" in design.shared or not treatments >= {"drop", "impute"}:
        return design
    return replace(design, shared=design.shared | {"data.missing": ["drop"]})


def _trees(design: Design) -> Iterator[dict[str, Any]]:
    for case in design.cases():
        for label in design.methods:
            yield overrides.compose(as_words(design.candidates(label, case)[0]))
