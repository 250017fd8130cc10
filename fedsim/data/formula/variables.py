"""What a formula's terms are made of: columns, factors, arithmetic, conditions and splines."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedsim.data.formula.arithmetic import columns_in, evaluate, is_condition
from fedsim.data.formula.syntax import Tree, arguments, refusal

Kind = Literal["column", "factor", "number", "condition"]

MOST_KNOTS = 50
CONDITION_LEVELS = ["False", "True"]


@dataclass(frozen=True)
class Variable:
    name: str
    kind: Kind  # a plain column is of the kind that its cells are
    value: Tree
    reference: Tree | None = None  # a factor's level that the others are compared with
    knots: tuple[float, ...] = ()  # of a natural spline, with its two boundaries
    is_relevelled_column: bool = False  # as in relevel(arm, 'b'), with no factor() inside

    @property
    def is_computed(self) -> bool:
        return self.kind in ("number", "condition")

    @property
    def names(self) -> list[str]:
        """Of the columns that it gives."""
        return [f"{self.name}{n}" for n in range(1, len(self.knots))] or [self.name]

    @property
    def columns(self) -> list[str]:
        """Those of the file that it is made of."""
        return list(dict.fromkeys(columns_in(self.value)))


def variable(tree: Tree) -> Variable:
    if tree.kind == "name":
        if tree.word == ".":
            raise refusal("`.` would differ from site to site. Name the columns.")
        return Variable(tree.word, "column", tree)
    if tree.kind != "call":
        raise refusal(f"{tree} is no term. Put it inside I(), as in I(age^2) or I(age > 65).")
    if tree.word in ("factor", "C", "as.factor"):
        return _factor(tree, **arguments(tree, "x"))
    if tree.word == "relevel":
        return _factor(tree, **arguments(tree, "x", "ref"))
    if tree.word == "ns":
        return _spline(tree)
    return computed(tree)


def computed(tree: Tree) -> Variable:
    """A condition is a factor of two levels, as in R."""
    return replace(number(tree), kind="condition") if is_condition(tree) else number(tree)


def number(tree: Tree) -> Variable:
    if not list(columns_in(tree)):
        raise refusal(f"{tree} names no column. Leave it out.")
    return Variable(str(tree), "number", tree)


def _factor(call: Tree, x: Tree, ref: Tree | None = None) -> Variable:
    inner = computed(x) if is_condition(x) else variable(x)
    if inner.kind == "number" or (ref is not None and ref.kind == "call"):
        raise refusal(f"{call} needs a plain column, as in factor(stage) or relevel(stage, 'II').")
    # R's relevel takes only what is a factor already, so there the column keeps its kind.
    is_declared = ref is not None and inner.kind == "column"
    kind: Kind = "condition" if inner.kind == "condition" else "factor"
    return Variable(inner.name, kind, inner.value, ref, is_relevelled_column=is_declared)


def _spline(call: Tree) -> Variable:
    if len(call.parts) != 3:
        raise refusal(
            f"{call} needs its knots, so that all sites use the same, as in "
            "ns(age, knots=c(40,60), Boundary.knots=c(20,90))."
        )
    given = arguments(call, "x", "knots", "Boundary.knots")
    inner, ends = _constants(given["knots"]), _constants(given["Boundary.knots"])
    knots = (ends[0], *inner, ends[-1])
    if len(ends) != 2 or len(inner) > MOST_KNOTS or not (np.diff(knots) > 0).all():
        raise refusal(f"{call} needs two boundaries, and up to {MOST_KNOTS} knots between them.")
    return Variable(f"ns({given['x']})", "number", number(given["x"]).value, knots=knots)


def _constants(tree: Tree) -> list[float]:
    parts = tree.parts if tree[:2] == ("call", "c") else (tree,)
    values = [np.nan if list(columns_in(part)) else evaluate(part, None) for part in parts]
    if not np.isfinite(values).all():
        raise refusal(f"{tree} must be numbers, as in c(40,60).")
    return sorted(map(float, values))
