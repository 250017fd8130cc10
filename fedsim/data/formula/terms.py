"""What a formula asks for: its target, its terms and its special parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Literal

import numpy as np

from fedsim.data.formula.syntax import (
    Tree,
    arguments,
    columns_in,
    constant,
    in_key,
    is_condition,
    listed_values,
    operation,
    refusal,
    tree_of,
)

# -- Variables: columns, factors, arithmetic, conditions, bands and splines.

Kind = Literal["column", "factor", "number", "condition", "levels"]

MOST_KNOTS, HIGHEST_POWER = 50, 10
CONDITION_LEVELS = ["False", "True"]


@dataclass(frozen=True)
class Variable:
    name: str
    kind: Kind  # a plain column is of the kind that its cells are
    value: Tree
    reference: Tree | None = None  # a factor's level that the others are compared with
    knots: tuple[float, ...] = ()  # of a natural spline, with its two boundaries
    is_relevelled_column: bool = False  # as in relevel(arm, 'b'), with no factor() inside
    degree: int = 0  # of a polynomial
    levels: tuple[tuple[str, Tree], ...] = ()  # in order, each with the condition for it

    @property
    def is_computed(self) -> bool:
        return self.kind in ("number", "condition", "levels")

    @property
    def names(self) -> list[str]:
        """Of the columns that it gives."""
        count = self.degree or len(self.knots) - 1
        return [f"{self.name}{n + 1}" for n in range(count)] or [self.name]

    @property
    def columns(self) -> list[str]:
        """Those of the file that it is made of."""
        return list(dict.fromkeys(columns_in(self.value)))


def variable(tree: Tree) -> Variable:
    if tree.kind == "name":
        if tree.word == ".":
            raise refusal(
                "`.` would differ from site to site. Name the columns. To use all, give "
                "data.target and strategy=glm in place of the formula."
            )
        return Variable(tree.word, "column", tree)
    if tree.kind != "call":
        raise refusal(f"{tree} is no term. Put it inside I(), as in I(age^2) or I(age > 65).")
    if tree.word in ("factor", "C", "as.factor", "ordered"):
        given = arguments(tree, "x", optional=("levels", "labels", "ordered"))
        if given.keys() & {"levels", "labels"}:
            return _listed_factor(tree, given)
        return _factor(tree, given["x"])
    if tree.word == "cut":
        return _bands(tree)
    if tree.word == "poly":
        return _polynomial(tree)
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
    kind: Kind = inner.kind if inner.is_computed else "factor"
    return replace(inner, kind=kind, reference=ref, is_relevelled_column=is_declared)


def _listed_factor(call: Tree, given: dict[str, Tree]) -> Variable:
    """As in R, a value that isn't listed is missing."""
    if (x := given["x"]).kind != "name" or "levels" not in given:
        raise refusal(f"{call} needs a column and its levels, as in factor(pain, c('no','some')).")
    values = listed_values(given["levels"])
    tests = [operation("==", x, value) for value in values]
    return _with_levels(x.word, call, given, [value.word for value in values], tests)


def _bands(call: Tree) -> Variable:
    given = arguments(call, "x", "breaks", optional=("labels", "include.lowest", "right"))
    x, breaks = number(given["x"]).value, sorted(_constants(given["breaks"]))
    if len(set(breaks)) != len(breaks) or len(breaks) < 3:
        raise refusal(
            f"{call} needs three different breaks or more, so that all sites use the same, as in "
            "cut(age, c(-Inf,40,65,Inf))."
        )
    is_right = "right" not in given or _is_true(given["right"])
    has_both = "include.lowest" in given and _is_true(given["include.lowest"])
    names, tests = [], []
    for low, high in pairwise(breaks):
        has_low = not is_right or (has_both and low == breaks[0])
        has_high = is_right or (has_both and high == breaks[-1])
        ends = [Tree("number", f"{end:.15g}") for end in (low, high)]
        above = operation(">=" if has_low else ">", x, ends[0])
        tests.append(operation("&", above, operation("<=" if has_high else "<", x, ends[1])))
        name = f"{'[' if has_low else '('}{ends[0]},{ends[1]}{']' if has_high else ')'}"
        names.append(name.replace("inf", "Inf"))
    return _with_levels(f"cut({x})", call, given, names, tests)


def _with_levels(
    name: str, call: Tree, given: dict[str, Tree], names: list[str], tests: list[Tree]
) -> Variable:
    if "labels" in given:
        names = [label.word for label in listed_values(given["labels"])]
    if len(set(names)) != len(tests) or len(names) != len(tests):
        raise refusal(f"{call} needs a different name for each of its {len(tests)} levels.")
    return Variable(name, "levels", given["x"], levels=tuple(zip(names, tests, strict=True)))


def _polynomial(call: Tree) -> Variable:
    given = arguments(call, "x", "degree", optional=("raw",))
    if "raw" not in given or not _is_true(given["raw"]):
        raise refusal(
            f"{call} would need a basis that is made from all the rows. Add raw=TRUE, which gives "
            "the same fit and tests, in plain powers."
        )
    if (degree := constant(given["degree"])) not in range(1, HIGHEST_POWER + 1):
        raise refusal(f"{call} needs a whole degree from 1 to {HIGHEST_POWER}.")
    return Variable(f"poly({given['x']})", "number", number(given["x"]).value, degree=int(degree))


def _spline(call: Tree) -> Variable:
    if len(call.parts) != 3:
        raise refusal(
            f"{call} needs its knots, so that all sites use the same, as in "
            "ns(age, knots=c(40,60), Boundary.knots=c(20,90))."
        )
    given = arguments(call, "x", "knots", "Boundary.knots")
    inner, ends = (sorted(_constants(given[name])) for name in ("knots", "Boundary.knots"))
    knots = (ends[0], *inner, ends[-1])
    is_rising = np.isfinite(knots).all() and (np.diff(knots) > 0).all()
    if len(ends) != 2 or len(inner) > MOST_KNOTS or not is_rising:
        raise refusal(f"{call} needs two boundaries, and up to {MOST_KNOTS} knots between them.")
    return Variable(f"ns({given['x']})", "number", number(given["x"]).value, knots=knots)


def _is_true(tree: Tree) -> bool:
    """Only in a switch are T and F sure to be no columns."""
    return tree.word == "T" if tree.word in ("T", "F") else bool(constant(tree))


def _constants(tree: Tree) -> list[float]:
    values = [float(v.word) if v.kind == "number" else np.nan for v in listed_values(tree)]
    if np.isnan(values).any():
        raise refusal(f"{tree} must be numbers, as in c(40,60).")
    return values


# -- `data.where`.


@lru_cache
def criteria(text: str) -> list[Tree]:
    """The conditions that & joins at the top, each of which is a step of the flow chart."""
    with in_key("data.where"):
        tree, later = tree_of(text), list[Tree]()
        while tree.is_operator("&"):
            later.append(tree.parts[1])
            tree = tree.parts[0]
        for step in (steps := [tree, *reversed(later)]):
            if not (list(columns_in(step)) and (is_condition(step) or step.kind == "name")):
                raise refusal(f"{step} is no condition on a column. Write one, as in age >= 40.")
        return steps


# -- The formula.

Term = tuple[Variable, ...]  # their product; the intercept has none
MOST_TERMS = 1_000
SHAPE = ("knots", "degree", "levels")  # of a variable
ANY_CLIENT = "client"  # as a group, it stands for the clients, whatever their column is called


@dataclass
class Terms:
    """The fixed part of a formula, or what stands before a bar. Each has its own columns."""

    products: list[Term] = field(default_factory=list)  # main effects first
    has_intercept: bool = True
    is_correlated: bool = True  # as random terms are, unless they stand before ||


@dataclass
class Formula:
    response: Variable
    time: Variable | None = None  # of Surv(time, event), whose event is the response
    entry: Variable | None = None  # of Surv(entry, time, event)
    counts: tuple[Variable, ...] = ()  # of cbind(cases, others), whose share is the response
    fixed: Terms = field(default_factory=Terms)
    offsets: list[Variable] = field(default_factory=list)
    random: Terms | None = None
    is_stratified: bool = False
    strata: list[Variable] = field(default_factory=list)  # one of them may be the clients
    group: str | None = None  # that the random terms name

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
        used = (*self.variables, *self.strata)
        return list(dict.fromkeys(each.name for each in used if not each.is_computed))

    @property
    def columns(self) -> list[str]:
        """All that it reads but the target and the group."""
        times = filter(None, [self.time, self.entry])
        used = [*self.variables, *self.offsets, *times, *self.strata]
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
            "entry": self.entry,
            "strata": self.is_stratified,
            "cbind": self.counts,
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
    strata = Terms([(each,) for each in formula.strata if each.is_computed])
    for part in filter(None, (formula.fixed, formula.random, strata)):
        own: dict[str, Variable] = {}
        for each in (each for term in part.products for each in term):
            other = seen.setdefault(each.name, each)
            is_alike = each.kind == other.kind
            is_alike |= each.is_relevelled_column or other.is_relevelled_column
            is_alike &= all(getattr(each, n) == getattr(other, n) for n in SHAPE)
            if not is_alike or own.setdefault(each.name, each) != each:
                raise refusal(
                    f"{each.name} is written in two ways. Write it the same way in every term."
                )


def _with_response(tree: Tree) -> Formula:
    if tree.is_call("Surv"):
        times = ("time", "time2") if len(tree.parts) == 3 else ("time",)
        given = arguments(tree, *times, "event")
        *entry, time = (number(given[name]) for name in times)
        event = given["event"]
        response = variable(event) if event.kind == "name" else computed(event)
        return Formula(response, time, entry[0] if entry else None)
    if tree.is_call("cbind"):
        given = arguments(tree, "cases", "others")
        cases, others = number(given["cases"]), number(given["others"])
        both = operation("+", cases.value, others.value)
        return Formula(Variable(f"share({cases.name})", "number", both), counts=(cases, others))
    response = variable(tree) if tree.kind in ("name", "call") else computed(tree)
    if response.knots or response.degree or response.reference:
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
    if tree.is_call("offset"):
        formula.offsets.append(number(arguments(tree, "x")["x"]))
        return True
    if tree.is_call("strata"):
        formula.is_stratified = True
        formula.strata += [_factor(tree, x) for x in tree.parts if x != Tree("name", ANY_CLIENT)]
        return True
    if not (tree.kind == "brackets" and tree.parts[0].is_operator("|", "||")):
        return False
    slopes, group = tree.parts[0].parts
    if formula.random:
        raise refusal(
            "the only groups are the clients. Put all random terms before one bar, as in "
            "(1 + age | school), or before || if they aren't to be correlated."
        )
    formula.random = replace(_right_side(slopes, None), is_correlated=tree.parts[0].word == "|")
    if not (formula.random.products or formula.random.has_intercept):
        raise refusal(f"{tree} has no random term. Write (1 | {group}).")
    if group.kind != "name":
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
    if tree.is_operator("/"):  # nested: a/b is a + a:b
        left, right = map(_expanded, tree.parts)
        return _distinct([*left, *_products([tuple(v for term in left for v in term)], right)])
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
