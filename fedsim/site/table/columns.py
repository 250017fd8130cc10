"""The columns that a site publishes, and the few things that a run may make of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat

from fedsim.base import settings
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Name, Names, Positive
from fedsim.data.formula.syntax import (
    COMPARISONS,
    Tree,
    columns_in,
    date_test,
    evaluate,
    is_condition,
    membership,
)
from fedsim.data.formula.terms import CONDITION_LEVELS, Formula, Variable, criteria
from fedsim.data.spelling import name_key, spell, to_number
from fedsim.data.tables.column import level
from fedsim.data.tables.settings import NO_TARGET, TableSettings
from fedsim.data.tables.weights import Propensity
from fedsim.stats.catalogue import COUNTS

WHOLE_FILE = "all"  # as `columns`: no table is published, and a run reads the file as it is


class Every(BaseModel, extra="forbid"):
    every: Positive


@dataclass(frozen=True, kw_only=True)
class Column:
    """The keys are explained in templates/site.yaml. Levels and cuts are those after any change."""

    kind: Literal["number", "category", "date"]
    levels: Names | None = None
    cuts: list[FiniteFloat] | Every = field(default_factory=list)
    rename: Name | None = None
    recode: dict[Name, Name | None] = field(default_factory=dict)
    multiply: Annotated[FiniteFloat, Field(strict=True)] = 1.0
    add: Annotated[FiniteFloat, Field(strict=True)] = 0.0

    def has_cut(self, value: float) -> bool:
        if isinstance(self.cuts, Every):
            return round(value / self.cuts.every, 9) % 1 == 0
        return value in self.cuts

    @property
    def spelled_cuts(self) -> str:
        if isinstance(self.cuts, Every):
            return f"every {spell(self.cuts.every)}"
        return listed(map(spell, self.cuts), 30) or "none"


def read_columns(stored: Any) -> dict[str, Column]:
    """From site.yaml, by their names in the file."""
    if not (isinstance(stored, dict) and stored):
        raise InputError(f"columns must be null, {WHOLE_FILE}, or a line for each column.")
    columns = {}
    for name, block in stored.items():
        key = f"columns.{name}"
        if not isinstance(block, dict):
            raise InputError(f"{key} must say what it is, as in {{kind: number}}.")
        column = columns[str(name)] = Column(**settings.arguments(key, block, Column)[0])
        if column.kind == "category" and column.levels is None:
            raise InputError(f"{key} has categories. List those to publish, as in levels: [f, m].")
        idle = {"category": {"cuts", "multiply", "add"}, "date": {"levels", "recode"}, "number": ()}
        if unused := sorted(block.keys() & idle[column.kind]):
            raise InputError(f"{key} is a {column.kind}, and has no use for {listed(unused)}.")
        if column.kind == "number" and None in map(to_number, column.levels or ()):
            raise InputError(f"{key} has levels that are no numbers. Give it kind: category.")
    names = [name_key(column.rename or name) for name, column in columns.items()]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"Several columns would be published as {listed(twice)}. Rename one.")
    return columns


# -- What a run may make of them. With free arithmetic, a formula could pick out any one row.

POWERS = (2, 3)
BARE_POWERS = (-2, -1, -0.5, 0.5)  # of a column that isn't shifted, as its pole could be any row
LARGEST = 1e6  # past this, overflow or rounding would make a threshold of the run's choice
PERMITTED = (
    "A term there is one column, which may be rescaled, and put in log(), sqrt(), ns() or a power "
    "up to 3; or the difference of two columns; or a condition on one. Join terms with * or :"
)


class Vocabulary:
    """None of its refusals depends on the rows."""

    def __init__(self, columns: dict[str, Column], client: str | None) -> None:
        self.names = [column.rename or name for name, column in columns.items()]
        self._columns = dict(zip(map(name_key, self.names), columns.values(), strict=True))
        if client is not None:
            self._columns[name_key(client)] = Column(kind="category", levels=[])

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._columns

    def __getitem__(self, name: str) -> Column:
        self.require(name)
        return self._columns[name_key(name)]

    def require(self, name: str) -> None:
        if name not in self:
            raise InputError(
                f"It doesn't publish a column {name}. It has {listed(self.names, 40)}. Its "
                "operator can add or rename one under `columns` in site.yaml."
            )

    @property
    def dates(self) -> list[str]:
        """Those that it has as days since 1970."""
        return [n for n in self.names if (self[n].kind, self[n].multiply) == ("date", 1)]

    def check_names(self, data: TableSettings) -> None:
        for name in [data.target, *(data.features or ()), *data.read_besides]:
            if name != NO_TARGET:
                self.require(name)

    def codes(self, data: TableSettings) -> dict[str, dict[str, list[str]]]:
        """Of each column that a run names: its levels, and the values that it is compared with."""
        formula = data.parsed_formula
        trees = [*criteria(data.where)] if data.where is not None else []
        for variable in _variables(formula) if formula else ():
            if variable.is_computed:
                trees += [test for _, test in variable.levels] or [variable.value]
        compared = [(name_key(name), v) for tree in trees for name, v in _comparisons(tree)]
        found = {}
        for name in filter(self.__contains__, [data.target, *_used(data)]):
            if not (levels := [level(each) for each in self[name].levels or ()]):
                continue
            values = [value for key, value in compared if key == name_key(name)]
            texts = [level(each.word) for each in values if each.kind == "text"]
            if name_key(name) == name_key(data.target):  # data.positive ignores case
                spelled = dict(zip(map(name_key, levels), levels, strict=True))
                texts += [spelled.get(name_key(v), v) for v in map(level, data.positive or ())]
            numbers = [spell(evaluate(each, None)) for each in values if each.kind != "text"]
            found[name] = {"levels": levels, "texts": texts, "numbers": numbers}
        return found

    def check_uses(self, data: TableSettings, family: str | None) -> None:
        formula = data.parsed_formula
        # Whether I(90 - age) is ever negative would be a condition at any cut.
        if family in COUNTS and formula and formula.response.kind == "number":
            raise InputError(
                f"It takes only a plain column as a count, and not {formula.response.name}."
            )
        as_levels = [*data.categorical, *(n for n, v in data.public.items() if isinstance(v, list))]
        has_classes = data.positive or data.task == "classification"
        if has_classes and not (formula and formula.response.kind in ("condition", "levels")):
            as_levels.append(data.target)
        for name in filter(self.__contains__, as_levels):
            self._require_levels(name)
        if formula is not None:
            self._check_formula(formula)
        for step in criteria(data.where) if data.where is not None else ():
            self._check_condition(step)
        if isinstance(fit := data.weights, Propensity):
            self._check_formula(fit.parsed)
            for name in [fit.parsed.response.name, *filter(fit.columns.get, fit.columns)]:
                if name in self:
                    self._require_levels(name)

    def _check_formula(self, formula: Formula) -> None:
        for variable in _variables(formula):
            self._check_variable(variable)
        for offset in formula.offsets:
            if not _is_logarithm(offset.value) and offset.value.kind != "name":
                raise InputError(
                    f"It doesn't take offset({offset.value}), which could put all the weight "
                    "on one row. Give a column, or its log()."
                )
        for count in (each.value for each in formula.counts):
            if not (count.kind == "name" or _is_difference(count)):
                raise InputError(f"It takes a count as a column or a difference, and not {count}.")

    def _require_levels(self, name: str) -> None:
        if self[name].levels is None:
            raise InputError(
                f"It publishes no levels of {name}, so a run can't take that as categories. Use "
                f"it as a number, or divide it, as in I({name} > 50), at a cut that it has: "
                f"{self[name].spelled_cuts}. Its operator can list `levels` in site.yaml."
            )

    def _require_numbers(self, name: str) -> None:
        words = {level(each) for each in self[name].levels or () if to_number(each) is None}
        if words - set(CONDITION_LEVELS):
            raise InputError(
                f"It publishes {name} as words, and not as numbers. Compare it with a level in "
                "quotes, which `fedsim describe` shows, or have its operator give the levels "
                "numbers with `recode` in site.yaml."
            )

    def _check_variable(self, variable: Variable) -> None:
        tree = variable.value
        if variable.knots:
            if tree.kind != "name":
                raise _unpermitted(tree)
            for knot in variable.knots:
                self._require_cut(tree.word, knot)
            return
        core = _unscaled(tree)
        if variable.levels:
            for _, test in variable.levels:
                self._check_condition(test)
        elif variable.degree:
            if variable.degree > max(POWERS) or not _is_simple(core):
                raise _unpermitted(tree)
        elif is_condition(core) and len(variable.columns) == 1:
            self._check_condition(core)
        elif not (_is_difference(core) or _is_simple(core) or _is_power(core)):
            raise _unpermitted(tree)
        elif variable.kind == "number":
            for name in variable.columns:
                self._require_numbers(name)

    def _check_condition(self, tree: Tree) -> None:
        if tree.kind == "name":
            self._require_levels(tree.word)
            self._require_numbers(tree.word)
        elif dated := date_test(tree):
            self._require_date(*dated)
        elif tree.is_operator(*COMPARISONS):
            self._check_comparison(tree)
        elif tree.is_operator("%in%"):
            for test in membership(tree):
                self._check_comparison(test)
        elif not (is_condition(tree) or tree.kind == "brackets"):
            raise _unpermitted(tree)
        elif tree[:2] != ("call", "is.na"):
            for part in tree.parts:
                self._check_condition(part)

    def _check_comparison(self, tree: Tree) -> None:
        names = [p.word for p in tree.parts if p.kind == "name" and not _is_constant(p)]
        others = [p for p in tree.parts if p.kind != "name" or _is_constant(p)]
        if not others:  # as in end > start
            return
        if not names or not (others[0].kind == "text" or _is_constant(others[0])):
            raise _unpermitted(tree)
        if others[0].kind == "text":
            self._require_levels(names[0])
        elif self[names[0]].levels is not None:
            self._require_numbers(names[0])
        elif not math.isinf(value := evaluate(others[0], None)):
            self._require_cut(names[0], value)

    def _require_date(self, name: str, day: float) -> None:
        days = (date(1970, 1, 1) + timedelta(day + later) for later in (0, 1))
        if name_key(name) not in map(name_key, self.dates) or all(each.day != 1 for each in days):
            raise InputError(
                f"It divides {name} by a date only if it publishes that as `kind: date`, and only "
                "at the first or the last day of a month."
            )

    def _require_cut(self, name: str, value: float) -> None:
        if not self[name].has_cut(value):
            raise InputError(
                f"It publishes no cut of {name} at {spell(value)}. Use one that it has: "
                f"{self[name].spelled_cuts}. Its operator can add to `cuts` in site.yaml."
            )


def _variables(formula: Formula) -> Iterator[Variable]:
    yield from formula.counts or [formula.response]
    yield from (*formula.variables, *formula.offsets, *formula.strata)
    yield from filter(None, [formula.time, formula.entry])


def _used(data: TableSettings) -> list[str]:
    formula = data.parsed_formula
    return [*(formula.columns if formula else data.features or ()), *data.read_besides]


def _comparisons(tree: Tree) -> Iterator[tuple[str, Tree]]:
    """Each column with a value that it must equal, or not. A column by itself is true where 1."""
    if tree.kind == "name":
        yield tree.word, Tree("number", "1")
    elif tree.is_operator("==", "!="):
        for column, value in (tree.parts, tree.parts[::-1]):
            if column.kind == "name" and (value.kind == "text" or _is_constant(value)):
                yield column.word, value
    elif tree.is_operator("%in%"):
        for test in membership(tree):
            yield from _comparisons(test)
    elif not (tree.is_operator(*COMPARISONS) or tree.is_call("is.na")):
        for part in tree.parts:
            yield from _comparisons(part)


def _is_difference(tree: Tree) -> bool:
    return tree.is_operator("-") and [part.kind for part in tree.parts] == ["name"] * 2


def _is_constant(tree: Tree) -> bool:
    return not any(columns_in(tree))


def _unscaled(tree: Tree, slope: float = 1.0) -> Tree:
    """What is left once brackets, and constants that are added or multiplied, are taken off."""
    if not 1 / LARGEST <= abs(slope) <= LARGEST:
        raise _unpermitted(tree)
    is_sign = tree.is_operator("+", "-") and len(tree.parts) == 1
    if (
        is_sign
        or tree.kind in ("brackets", "keyword")
        or tree[:2] in (("call", "I"), ("call", "as.numeric"))
    ):
        return _unscaled(tree.parts[0], slope)
    if not tree.is_operator("+", "-", "*", "/"):
        return tree
    for own, other in (tree.parts, tree.parts[::-1]):
        if _is_constant(other) and not (tree.word == "/" and other is tree.parts[0]):
            value = abs(evaluate(other, None))
            if not value <= LARGEST or (tree.word in "*/" and value < 1 / LARGEST):
                raise _unpermitted(tree)
            return _unscaled(own, slope * {"*": value, "/": 1 / (value or 1)}.get(tree.word, 1))
    return tree


def _is_unshifted(tree: Tree) -> bool:
    """A column, perhaps in another unit."""
    if tree.kind in ("brackets", "keyword"):
        return _is_unshifted(tree.parts[0])
    is_scaled = tree.is_operator("*", "/") and "name" in (part.kind for part in tree.parts)
    return tree.kind == "name" or (is_scaled and _unscaled(tree).kind == "name")


def _is_logarithm(tree: Tree) -> bool:
    if tree[:2] != ("call", "log"):
        return False
    inner = tree.parts[0]
    if inner.is_operator("+") and len(inner.parts) == 2:
        for own, other in (inner.parts, inner.parts[::-1]):
            if other.kind == "number" and float(other.word) in (0.5, 1):
                return own.kind == "name"
    return _is_unshifted(inner)


def _is_simple(tree: Tree) -> bool:
    is_root = tree[:2] == ("call", "sqrt") and _is_unshifted(tree.parts[0])
    return tree.kind == "name" or is_root or _is_logarithm(tree)


def _is_power(tree: Tree) -> bool:
    if not (tree.is_operator("^") and _is_constant(tree.parts[1])):
        return False
    base, power = tree.parts[0], evaluate(tree.parts[1], None)
    if power in POWERS:
        return _is_simple(_unscaled(base))
    return power in BARE_POWERS and _is_unshifted(base)


def _unpermitted(tree: Tree) -> InputError:
    return InputError(f"It doesn't take {tree} in a formula or a condition. {PERMITTED}.")
