"""What a formula's terms are made of: columns, and the closed list of functions of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedsim.data.formula.syntax import Tree, refusal

FUNCTIONS: dict[str, Callable[..., Any]] = {"log": np.log, "sqrt": np.sqrt, "I": np.positive}
ARITHMETIC: dict[tuple[str, int], Callable[..., Any]] = {
    ("+", 1): np.positive,
    ("-", 1): np.negative,
    ("+", 2): np.add,
    ("-", 2): np.subtract,
    ("*", 2): np.multiply,
    ("/", 2): np.divide,
    ("^", 2): np.power,
}
KNOWN = "factor, C, relevel, log, sqrt, I, ns, offset, strata and Surv"
MOST_KNOTS = 50


@dataclass(frozen=True)
class Variable:
    name: str
    kind: Literal["column", "factor", "number"]  # a plain column is of the kind that its cells are
    value: Tree
    reference: str | None = None  # a factor's level that the others are compared with
    knots: tuple[float, ...] = ()  # of a natural spline, with its two boundaries

    @property
    def names(self) -> list[str]:
        """Of the columns that it gives."""
        return [f"{self.name}{n}" for n in range(1, len(self.knots))] or [self.name]

    @property
    def columns(self) -> list[str]:
        """Those of the file that it is made of."""
        return list(dict.fromkeys(_names(self.value)))


def variable(tree: Tree) -> Variable:
    if tree.kind == "name":
        if tree.word == ".":
            raise refusal("`.` would differ from site to site. Name the columns.")
        return Variable(tree.word, "column", tree)
    if tree.kind != "call":
        raise refusal(f"{tree} is no term. Put arithmetic inside I(), as in I(age^2).")
    if tree.word in ("factor", "C", "as.factor"):
        return _factor(tree, **arguments(tree, "x"))
    if tree.word == "relevel":
        return _factor(tree, **arguments(tree, "x", "ref"))
    if tree.word == "ns":
        return _spline(tree)
    return number(tree)


def number(tree: Tree) -> Variable:
    if not list(_names(tree)):
        raise refusal(f"{tree} names no column. Leave it out.")
    return Variable(str(tree), "number", tree)


def arguments(call: Tree, *names: str) -> dict[str, Tree]:
    """By R's rule: those with keywords first, and the rest in order."""
    found = {part.word: part.parts[0] for part in call.parts if part.kind == "keyword"}
    rest = (part for part in call.parts if part.kind != "keyword")
    found |= zip((name for name in names if name not in found), rest, strict=False)
    if len(call.parts) != len(names) or found.keys() != set(names):
        raise refusal(f"{call} must have the form {call.word}({', '.join(names)}).")
    return found


def evaluate(tree: Tree, column: Callable[[str], np.ndarray]) -> Any:
    """For a tree that `number` has accepted."""
    if tree.kind == "name":
        return column(tree.word)
    if tree.kind == "number":
        return float(tree.word)
    values = [evaluate(part, column) for part in tree.parts]
    if tree.kind == "brackets":
        return values[0]
    with np.errstate(all="ignore"):  # the reader refuses what isn't finite, with its line
        if tree.kind == "call":
            return FUNCTIONS[tree.word](*values)
        return ARITHMETIC[tree.word, len(values)](*values)


def _names(tree: Tree) -> Iterator[str]:
    """The columns of a piece of arithmetic. Anything else in it is refused."""
    if tree.kind == "name":
        yield tree.word
    elif tree.kind == "call" and tree.word not in FUNCTIONS:
        raise refusal(
            f"{tree.word}() can't be used here. The functions are {KNOWN}, and only log and sqrt "
            "may be part of arithmetic."
        )
    elif tree.kind == "call":
        yield from _names(arguments(tree, "x")["x"])
    elif tree.kind in ("number", "brackets") or tree.is_operator(*"+-*/^"):
        for part in tree.parts:
            yield from _names(part)
    else:
        raise refusal(f"{tree} is no arithmetic. Use numbers, columns and + - * / ^.")


def _factor(call: Tree, x: Tree, ref: Tree | None = None) -> Variable:
    inner = variable(x)
    if inner.kind == "number" or (ref is not None and ref.kind == "call"):
        raise refusal(f"{call} needs a plain column, as in factor(stage) or relevel(stage, II).")
    return Variable(inner.name, "factor", inner.value, None if ref is None else str(ref))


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
    values = [np.nan if list(_names(part)) else evaluate(part, np.array) for part in parts]
    if not np.isfinite(values).all():
        raise refusal(f"{tree} must be numbers, as in c(40,60).")
    return sorted(map(float, values))
