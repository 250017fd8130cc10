"""What a formula asks for: its target, its terms and its special parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from fedsim.data.formula.syntax import Tree, refusal, tree_of
from fedsim.data.formula.variables import Variable, arguments, number, variable

Term = tuple[Variable, ...]  # their product; the intercept has none
MOST_TERMS = 1_000
ANY_CLIENT = "client"  # as a group, it stands for the clients, whatever their column is called


@dataclass
class Formula:
    response: Variable
    time: Variable | None = None  # of Surv(time, event), whose event is the response
    terms: list[Term] = field(default_factory=list)  # main effects first
    has_intercept: bool = True
    offsets: list[Variable] = field(default_factory=list)
    random: list[Term] | None = None
    is_stratified: bool = False
    group: str | None = None  # that the random terms or the strata name

    @property
    def target(self) -> str:
        return self.response.columns[0]

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(each for term in self.terms for each in term))

    @property
    def plain(self) -> list[str]:
        """The columns that it takes as they are."""
        return [each.name for each in self.variables if each.kind != "number"]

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
            "no intercept": not self.has_intercept,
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
        formula.has_intercept, formula.terms = _right_side(tree.parts[1], formula)
    except RecursionError:
        raise refusal("it is nested too deeply, or has too many terms. Simplify it.") from None
    names = [each.name for each in formula.variables]
    for name in (name for name in names if names.count(name) > 1):
        raise refusal(f"{name} is written in two ways. Write it the same way in every term.")
    for term in formula.random or ():
        if term and set(term) not in map(set, formula.terms):
            name = ":".join(each.name for each in term)
            raise refusal(f"{name} has a random slope but no fixed one. Add + {name}.")
    if not (formula.terms or formula.has_intercept):
        raise refusal("it leaves nothing to fit. Add a term.")
    return formula


def _with_response(tree: Tree) -> Formula:
    if tree[:2] == ("call", "Surv"):
        given = arguments(tree, "time", "event")
        if given["event"].kind != "name":
            raise refusal(f"the event of {tree} must be a column. data.positive picks its values.")
        return Formula(variable(given["event"]), time=number(given["time"]))
    response = variable(tree)
    if response.knots or response.reference:
        raise refusal(f"{tree} can't be the target. data.positive chooses a class.")
    return Formula(response)


def _right_side(tree: Tree, formula: Formula | None) -> tuple[bool, list[Term]]:
    """Whether there is an intercept, and the other terms. Special parts go into `formula`."""
    has_intercept, terms = True, list[Term]()
    for is_added, part in _summands(tree):
        if part.kind == "number" and part.word in ("0", "1"):
            has_intercept = is_added == (part.word == "1")
        elif not is_added:
            removed = list(map(set, _expanded(part)))
            terms = [term for term in terms if set(term) not in removed]
        elif formula is None or not _takes_special(part, formula):
            terms = _distinct([*terms, *_expanded(part)])
    order = list(dict.fromkeys(each for term in terms for each in term))
    return has_intercept, sorted((tuple(sorted(t, key=order.index)) for t in terms), key=len)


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
    elif tree.kind == "brackets" and tree.parts[0].is_operator("|"):
        slopes, group = tree.parts[0].parts
        has_intercept, terms = _right_side(slopes, None)
        formula.random = [(), *terms] if has_intercept else terms
    else:
        return False
    if formula.group is not None or group.kind != "name" or formula.random == []:
        raise refusal("the only groups are the clients. Name them once, as in (1 + age | school).")
    formula.group = group.word
    return True


def _expanded(tree: Tree) -> list[Term]:
    if tree.kind == "brackets" or tree.is_operator("+", "-"):
        has_intercept, terms = _right_side(tree.parts[0] if tree.kind == "brackets" else tree, None)
        if not has_intercept:
            raise refusal(f"{tree} drops the intercept inside brackets. Begin the terms with 0 +.")
        return terms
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
    found: dict[frozenset[str], Term] = {}
    for term in terms:
        found.setdefault(
            frozenset(f"{v.name} {v.kind} {v.reference} {v.knots}" for v in term), term
        )
    _check_count(len(found))
    return list(found.values())


def _check_count(terms: int) -> None:
    if terms > MOST_TERMS:
        raise refusal(f"it expands to over {MOST_TERMS:,} terms. Use fewer interactions.")
