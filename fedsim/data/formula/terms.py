"""What a formula asks for: its target, its terms and its special parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from fedsim.data.formula.syntax import (
    Tree,
    arguments,
    columns_in,
    evaluate,
    is_condition,
    refusal,
    tree_of,
)

# -- Variables: columns, factors, arithmetic, conditions and splines.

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


# -- The formula.

Term = tuple[Variable, ...]  # their product; the intercept has none
MOST_TERMS = 1_000
ANY_CLIENT = "client"  # as a group, it stands for the clients, whatever their column is called


@dataclass
class Terms:
    """The fixed part of a formula, or what stands before a bar. Each has its own columns."""

    products: list[Term] = field(default_factory=list)  # main effects first
    has_intercept: bool = True


@dataclass
class Formula:
    response: Variable
    time: Variable | None = None  # of Surv(time, event), whose event is the response
    fixed: Terms = field(default_factory=Terms)
    offsets: list[Variable] = field(default_factory=list)
    random: Terms | None = None
    is_stratified: bool = False
    group: str | None = None  # that the random terms or the strata name

    @property
    def target(self) -> str:
        return self.response.columns[0]

    @property
    def terms(self) -> list[Term]:
        """Fixed or random."""
        return _distinct(self.fixed.products + (self.random.products if self.random else []))

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(each for term in self.terms for each in term))

    @property
    def plain(self) -> list[str]:
        """The columns that it takes as they are."""
        return list(dict.fromkeys(each.name for each in self.variables if not each.is_computed))

    @property
    def columns(self) -> list[str]:
        """All that it reads but the target and the group."""
        used = [*self.variables, *self.offsets, *filter(None, [self.time])]
        names = [name for each in used for name in each.columns] + self.response.columns[1:]
        return list(dict.fromkeys(names))

    @property
    def parts(self) -> list[str]:
        """What only some strategies can fit."""
        present = {
            "no intercept": not self.fixed.has_intercept,
            "offset": self.offsets,
            "random": self.random,
            "Surv": self.time,
            "strata": self.is_stratified,
        }
        return [name for name, is_there in present.items() if is_there]


@lru_cache
def parse(text: str) -> Formula:
    try:
        tree = tree_of(text)
        if not tree.is_operator("~"):
            raise refusal("it needs a target, a ~ and the terms, as in y ~ age + sex.")
        formula = _with_response(tree.parts[0])
        formula.fixed = _right_side(tree.parts[1], formula)
    except RecursionError:
        raise refusal("it is nested too deeply, or has too many terms. Simplify it.") from None
    _refuse_two_spellings(formula)
    if not (formula.fixed.products or formula.fixed.has_intercept):
        raise refusal("it leaves nothing to fit. Add a term.")
    return formula


def _refuse_two_spellings(formula: Formula) -> None:
    """A column is read once, as one kind. Only its reference level may differ in a bar."""
    seen: dict[str, Variable] = {}
    for part in filter(None, (formula.fixed, formula.random)):
        own: dict[str, Variable] = {}
        for each in (each for term in part.products for each in term):
            other = seen.setdefault(each.name, each)
            is_alike = (each.kind, each.knots) == (other.kind, other.knots)
            is_alike |= each.is_relevelled_column or other.is_relevelled_column
            if not is_alike or own.setdefault(each.name, each) != each:
                raise refusal(
                    f"{each.name} is written in two ways. Write it the same way in every term."
                )


def _with_response(tree: Tree) -> Formula:
    if tree[:2] == ("call", "Surv"):
        given = arguments(tree, "time", "event")
        event = given["event"]
        response = variable(event) if event.kind == "name" else computed(event)
        return Formula(response, time=number(given["time"]))
    response = variable(tree)
    if response.knots or response.reference:
        raise refusal(f"{tree} can't be the target. data.positive chooses a class.")
    return Formula(response)


def _right_side(tree: Tree, formula: Formula | None) -> Terms:
    """Special parts go into `formula`."""
    has_intercept, terms, named = True, list[Term](), list[Variable]()
    for is_added, part in _summands(tree):
        if part.kind == "number" and part.word in ("0", "1"):
            has_intercept = is_added == (part.word == "1")
        elif not is_added or formula is None or not _takes_special(part, formula):
            new = _expanded(part)
            named += _named(part)
            removed = set() if is_added else set(map(frozenset, new))
            terms = [term for term in _distinct(terms + new) if frozenset(term) not in removed]
    # As in R, a product names its variables in the order in which the formula first does.
    order = {each: place for place, each in enumerate(dict.fromkeys(named))}
    products = [tuple(sorted(term, key=order.__getitem__)) for term in terms]
    return Terms(sorted(products, key=len), has_intercept)


def _named(tree: Tree) -> Iterator[Variable]:
    """The variables of terms that `_expanded` has accepted, in the order of the text."""
    if tree.kind in ("name", "call"):
        yield variable(tree)
    else:
        for part in tree.parts:
            yield from _named(part)


def _summands(tree: Tree) -> Iterator[tuple[bool, Tree]]:
    later = []
    while tree.is_operator("+", "-") and len(tree.parts) == 2:
        later.append((tree.word == "+", tree.parts[1]))
        tree = tree.parts[0]
    yield (tree.word == "+", tree.parts[0]) if tree.is_operator("+", "-") else (True, tree)
    yield from reversed(later)


def _takes_special(tree: Tree, formula: Formula) -> bool:
    if tree[:2] == ("call", "offset"):
        formula.offsets.append(number(arguments(tree, "x")["x"]))
        return True
    if tree[:2] == ("call", "strata"):
        group, formula.is_stratified = arguments(tree, "x")["x"], True
    elif tree.kind == "brackets" and tree.parts[0].is_operator("|", "||"):
        slopes, group = tree.parts[0].parts
        if tree.parts[0].word == "||" or formula.random:
            raise refusal(
                "the only groups are the clients, and their random terms are all correlated. "
                "Put them before one bar, as in (1 + age | school)."
            )
        formula.random = _right_side(slopes, None)
        if not (formula.random.products or formula.random.has_intercept):
            raise refusal(f"{tree} has no random term. Write (1 | {group}).")
    else:
        return False
    if formula.group is not None or group.kind != "name":
        raise refusal("the only groups are the clients. Name them once, as in (1 + age | school).")
    formula.group = group.word
    return True


def _expanded(tree: Tree) -> list[Term]:
    if tree.kind == "brackets" or tree.is_operator("+", "-"):
        inner = _right_side(tree.parts[0] if tree.kind == "brackets" else tree, None)
        if not inner.has_intercept:
            raise refusal(f"{tree} drops the intercept inside brackets. Begin the terms with 0 +.")
        return inner.products
    if tree.is_operator("*", ":"):
        left, right = map(_expanded, tree.parts)
        return _distinct([*(left + right if tree.word == "*" else ()), *_products(left, right)])
    if tree.is_operator("^") and tree.parts[0].kind == "brackets" and tree.parts[1].word.isdigit():
        base = terms = _expanded(tree.parts[0])
        for _ in range(min(int(tree.parts[1].word), len(base)) - 1):
            terms = _distinct([*terms, *_products(terms, base)])
        return terms
    return [(variable(tree),)]


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    _check_count(len(left) * len(right) // 10)  # a square names most of its terms several times
    return [tuple(dict.fromkeys(first + second)) for first in left for second in right]


def _distinct(terms: list[Term]) -> list[Term]:
    found: dict[frozenset[Variable], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    _check_count(len(found))
    return list(found.values())


def _check_count(terms: int) -> None:
    if terms > MOST_TERMS:
        raise refusal(f"it expands to over {MOST_TERMS:,} terms. Use fewer interactions.")
