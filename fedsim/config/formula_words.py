"""What `data.formula` implies for the other keys of a command."""

import re
from collections.abc import Mapping
from typing import Any

from fedsim.base.errors import InputError
from fedsim.data.formula.terms import ANY_CLIENT, Formula, parse

KEY = "data.formula"
UNQUOTED = re.compile(r"(\+*data\.formula)=(?!null$|[\"'])(.*)", re.DOTALL)
# Each special part in words, with a strategy that fits it.
PARTS = {
    "no intercept": ("a model with no intercept", "glm"),
    "offset": ("offset()", "glm"),
    "random": ("random terms", "mixed"),
    "Surv": ("Surv()", "cox"),
    "strata": ("strata()", "cox"),
}


def refuse_unfit(formula: Formula | None, name: str, strategy: object) -> None:
    """A strategy lists the special parts that it fits in `formula_parts`."""
    for part in formula.parts if formula else ():
        if part not in getattr(strategy, "formula_parts", ()):
            words, other = PARTS[part]
            raise InputError(
                f"strategy={name} can't fit {words}. Change data.formula, or use strategy={other}."
            )


def implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of inference, for the keys that aren't `given`."""
    if not isinstance(given.get(KEY), str):
        return {}
    formula = parse(given[KEY])
    values: dict[str, Any] = {"target": formula.target, "features": None, "missing": "drop"}
    if "data.split" not in given:  # which would otherwise have no effect
        values["test_fraction"] = 0
    if formula.group not in (None, ANY_CLIENT):
        values["client"] = formula.group
    return {f"data.{key}": value for key, value in values.items() if f"data.{key}" not in given}
