"""`data.formula` as a word of a command, and the strategies that can fit it."""

import re

from fedsim.base.errors import InputError
from fedsim.data.formula.terms import Formula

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


def method_for(formula: Formula) -> str:
    needed = {PARTS[part][1] for part in formula.parts}
    return next((name for name in ("cox", "mixed") if name in needed), "glm")
