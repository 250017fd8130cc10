"""A formula's arithmetic and conditions: the closed list of what they may hold, and their values.

As in R, a condition is 0 or 1, and NaN where a missing cell leaves it open.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from fedsim.data.formula.syntax import COMPARISONS, Tree, arguments, refusal

CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "sqrt": np.sqrt,
    "I": np.positive,
    "as.numeric": np.positive,
}
KNOWN = "factor, C, relevel, log, sqrt, as.numeric, I, ns, offset, strata and Surv"


class Cells(Protocol):
    def numbers(self, name: str) -> np.ndarray: ...

    def equal(self, name: str, level: str) -> np.ndarray: ...

    def days(self, first: str, second: str) -> list[np.ndarray] | None:
        """Both columns as numbers of days, if they hold dates."""


def _condition(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b))


def _not(a: Any) -> Any:
    return _condition(np.equal)(a, 0)


def _and(a: Any, b: Any) -> Any:
    return np.where((a == 0) | (b == 0), 0.0, _condition(np.logical_and)(a, b))


OPERATORS: dict[tuple[str, int], Callable[..., Any]] = {
    ("+", 1): np.positive,
    ("-", 1): np.negative,
    ("+", 2): np.add,
    ("-", 2): np.subtract,
    ("*", 2): np.multiply,
    ("/", 2): np.divide,
    ("^", 2): np.power,
    ("<", 2): _condition(np.less),
    ("<=", 2): _condition(np.less_equal),
    (">", 2): _condition(np.greater),
    (">=", 2): _condition(np.greater_equal),
    ("==", 2): _condition(np.equal),
    ("!=", 2): _condition(np.not_equal),
    ("!", 1): _not,
    ("&", 2): _and,
    ("|", 2): lambda a, b: _not(_and(_not(a), _not(b))),
}


def columns_in(tree: Tree) -> Iterator[str]:
    """Anything that is no arithmetic is refused."""
    if tree.kind == "name":
        yield from [] if tree.word in CONSTANTS else [tree.word]
    elif match := _level_test(tree):
        yield match[0]
    elif tree.kind == "call" and tree.word not in FUNCTIONS:
        raise refusal(
            f"{tree.word}() can't be used here. The functions are {KNOWN}, and only log, sqrt "
            "and as.numeric may be part of arithmetic."
        )
    elif tree.kind == "call":
        yield from columns_in(arguments(tree, "x")["x"])
    elif tree.kind in ("number", "brackets") or tree.is_operator(*(s for s, _ in OPERATORS)):
        for part in tree.parts:
            yield from columns_in(part)
    else:
        raise refusal(
            f"{tree} is no arithmetic. Use numbers, columns, + - * / ^, and conditions such as "
            "age > 65 & arm == 'treated'."
        )


def subtracted_in(tree: Tree) -> Iterator[str]:
    """The columns that follow a minus sign, as the start of a span of time does."""
    if tree.is_operator("-") and len(tree.parts) == 2:
        yield from columns_in(tree.parts[1])
    for part in tree.parts:
        yield from subtracted_in(part)


def is_condition(tree: Tree) -> bool:
    if tree.kind in ("brackets", "keyword") or tree[:2] == ("call", "I"):
        return is_condition(tree.parts[0])
    return tree.is_operator(*COMPARISONS, "!", "&", "|")


def evaluate(tree: Tree, cells: Cells | None) -> Any:
    """For a tree that `columns_in` has accepted. One that names no column needs no `cells`."""
    if tree.kind == "number" or (tree.kind == "name" and tree.word in CONSTANTS):
        return CONSTANTS[tree.word] if tree.word in CONSTANTS else float(tree.word)
    if cells and tree.kind == "name":
        return cells.numbers(tree.word)
    if cells and (match := _level_test(tree)):
        return cells.equal(*match) if tree.word == "==" else _not(cells.equal(*match))
    values = None
    if cells and tree.is_operator("-", *COMPARISONS) and _are_two_columns(tree.parts):
        values = cells.days(*(part.word for part in tree.parts))
    values = values or [evaluate(part, cells) for part in tree.parts]
    if tree.kind in ("brackets", "keyword"):
        return values[0]
    with np.errstate(all="ignore"):  # the reader refuses what isn't finite, with its line
        if tree.kind == "call":
            return FUNCTIONS[tree.word](*values)
        return OPERATORS[tree.word, len(values)](*values)


def _are_two_columns(parts: tuple[Tree, ...]) -> bool:
    return [part.kind == "name" and part.word not in CONSTANTS for part in parts] == [True, True]


def _level_test(tree: Tree) -> tuple[str, str] | None:
    """The column and the level, of a condition such as arm == 'treated'."""
    words = {part.kind: part.word for part in tree.parts}
    is_test = tree.is_operator("==", "!=") and words.keys() == {"name", "text"}
    return (words["name"], words["text"]) if is_test else None
