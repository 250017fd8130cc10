"""From a formula's text to its tree, with R's precedence, and the values of its arithmetic."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedsim.base.errors import InputError

# -- Parsing.

MOST_CHARACTERS = 4_000
TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
    | (?P<name>(?!\d)[\w.]+) | `(?P<quoted>[^`]+)` | (?P<text>'[^']*'|"[^"]*")
    | (?P<sign>%in%|\*\*|\|\||[<>=!]=|[-+*/:^~|&!<>(),=])
    )""",
    re.VERBOSE,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
BINDING = {"~": 1, "|": 2, "||": 2, "&": 3} | dict.fromkeys(COMPARISONS, 5)
BINDING |= {"+": 6, "-": 6, "*": 7, "/": 7, "%in%": 8, ":": 9, "^": 11}
UNARY = {"!": 4, "+": 10, "-": 10}


class Tree(NamedTuple):
    kind: str  # name, number, text, call, keyword, brackets or operator
    word: str
    parts: tuple["Tree", ...] = ()

    def __str__(self) -> str:
        return self.spelled(gap="")

    def spelled(self, gap: str = " ") -> str:
        """With that gap on both sides of a sign."""
        parts = [part.spelled(gap) for part in self.parts]
        if self.kind in ("call", "brackets"):
            return f"{self.word}({','.join(parts)})"
        if self.kind == "text":
            return f"'{self.word}'"
        if self.kind == "keyword":
            return f"{self.word}={parts[0]}"
        sign = self.word if self.word in ":^" else f"{gap}{self.word}{gap}"
        return sign.join(parts) if len(parts) == 2 else self.word + "".join(parts)

    def is_operator(self, *signs: str) -> bool:
        return self.kind == "operator" and self.word in signs

    def is_call(self, function: str) -> bool:
        return self.kind == "call" and self.word == function


def refusal(problem: str) -> InputError:
    return InputError(f"data.formula: {problem}")


@contextmanager
def in_key(key: str) -> Iterator[None]:
    """For another key that is written as a formula is, whose refusals are to name it."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace("data.formula", key),)
        raise
    except RecursionError:
        raise InputError(f"{key}: it is nested too deeply. Simplify it.") from None


def arguments(call: Tree, *names: str, optional: tuple[str, ...] = ()) -> dict[str, Tree]:
    """By R's rule: those with keywords first, and the rest in order."""
    found = {part.word: part.parts[0] for part in call.parts if part.kind == "keyword"}
    rest = (part for part in call.parts if part.kind != "keyword")
    found |= zip((name for name in names + optional if name not in found), rest, strict=False)
    if len(call.parts) != len(found) or not set(names) <= found.keys() <= {*names, *optional}:
        form = ", ".join([*names, *(f"{name}=" for name in optional)])
        raise refusal(f"{call} must have the form {call.word}({form}).")
    return found


def operation(sign: str, *parts: Tree) -> Tree:
    return Tree("operator", sign, parts)


def tree_of(text: str) -> Tree:
    if len(text) > MOST_CHARACTERS:
        raise refusal(f"it is longer than {MOST_CHARACTERS:,} characters. Shorten it.")
    tokens = _tokens(text.rstrip())[::-1]
    tree = _expression(tokens, 0)
    if tokens:
        raise _unexpected(tokens)
    return tree


def _tokens(text: str) -> list[Tree]:
    tokens, place = [], 0
    while place < len(text):
        if not (match := TOKEN.match(text, place)):
            rest = text[place:].strip()
            fix = "Put an unusual column name in backticks, as in `blood pressure`."
            raise refusal(f"it can't be read from {rest[:20]!r} on. {fix}")
        kind, place = str(match.lastgroup), match.end()
        word = match[kind][1:-1] if kind == "text" else match[kind]
        word = "^" if (kind, word) == ("sign", "**") else word
        tokens.append(Tree("name" if kind == "quoted" else kind, word))
    return tokens


def _expression(tokens: list[Tree], binding: int) -> Tree:
    """`tokens` has the next one last."""
    left = _operand(tokens)
    while tokens and tokens[-1].kind == "sign" and BINDING.get(tokens[-1].word, 0) > binding:
        sign = tokens.pop().word
        if sign in COMPARISONS and left.is_operator(*COMPARISONS):  # it would compare a 0 or 1
            raise refusal(
                f"{left.spelled()} is compared again. Join two conditions with &, as in "
                "40 < age & age < 60."
            )
        right = _expression(tokens, UNARY["-"] if sign == "^" else BINDING[sign])
        left = operation(sign, left, right)
    return left


def _operand(tokens: list[Tree]) -> Tree:
    for sign, binding in UNARY.items():
        if _takes(tokens, sign):
            return operation(sign, _expression(tokens, binding))
    if _takes(tokens, "("):
        inner = _expression(tokens, 0)
        if not _takes(tokens, ")"):
            raise _unexpected(tokens)
        return Tree("brackets", "", (inner,))
    if not tokens or tokens[-1].kind == "sign":
        raise _unexpected(tokens)
    token = tokens.pop()
    if token.kind != "name" or not _takes(tokens, "("):
        return token
    arguments = [_argument(tokens)]
    while _takes(tokens, ","):
        arguments.append(_argument(tokens))
    if not _takes(tokens, ")"):
        raise _unexpected(tokens)
    return Tree("call", token.word, tuple(arguments))


def _argument(tokens: list[Tree]) -> Tree:
    first = _expression(tokens, 0)
    if first.kind == "name" and _takes(tokens, "="):
        return Tree("keyword", first.word, (_expression(tokens, 0),))
    return first


def _takes(tokens: list[Tree], sign: str) -> bool:
    if is_next := tokens[-1:] == [Tree("sign", sign)]:
        tokens.pop()
    return is_next


def _unexpected(tokens: list[Tree]) -> InputError:
    if tokens[-1:] == [Tree("sign", "=")]:
        return refusal("'=' is out of place. To compare two values, write ==.")
    where = f"{tokens[-1].word!r} is out of place" if tokens else "it ends too early"
    if tokens and tokens[-1].word.lower() in ("and", "or", "in", "&"):
        return refusal(f"{where}. Write conditions as in age >= 40 & (sex == 'f' | ward %in% 1:3).")
    return refusal(
        f"{where}. Write it as in y ~ age * sex + log(dose), with backticks around a name that "
        "holds spaces."
    )


# -- A formula's arithmetic and conditions: the closed list of what they may hold, and their values.
#
# As in R, a condition is 0 or 1, and NaN where a missing cell leaves it open.

CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "Inf": np.inf}
MOST_LISTED = 1_000  # values in c(), seq() or a range
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "pmin": np.minimum,
    "pmax": np.maximum,
    "ifelse": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
    "I": np.positive,
    "as.numeric": np.positive,
}
PARAMETERS = {"pmin": ("x", "y"), "pmax": ("x", "y"), "ifelse": ("test", "yes", "no")}
WHOLE_TERMS = "factor, C, ordered, relevel, cut, ns, poly, offset, strata, cbind and Surv"


class Cells(Protocol):
    def numbers(self, name: str, is_summed: bool) -> np.ndarray: ...

    def equal(self, name: str, level: str) -> np.ndarray: ...

    def days(self, first: str, second: str) -> list[np.ndarray] | None:
        """Both columns as numbers of days, if they hold dates."""

    def dates(self, name: str) -> np.ndarray:
        """As days since 1970."""

    def missing(self, name: str) -> np.ndarray: ...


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
        if tree.word not in CONSTANTS:
            yield tree.word
    elif match := _level_test(tree) or date_test(tree):
        yield match[0]
    elif tree.is_operator("%in%"):
        for test in membership(tree):
            yield from columns_in(test)
    elif tree.is_call("is.na"):
        if (column := arguments(tree, "x")["x"]).kind != "name":
            raise refusal(f"{tree} needs a plain column, as in is.na(age).")
        yield column.word
    elif tree.is_call("as.Date"):
        _day(tree)
    elif tree.is_call("cluster"):
        raise refusal(f"leave {tree} out, and give data.person={tree.parts[0]}.")
    elif tree.is_call("strata"):
        raise refusal(
            f"{tree} must be a term of its own. For an effect in each stratum, write it as in "
            "drug + drug:sex + strata(sex)."
        )
    elif tree.kind == "call" and tree.word not in FUNCTIONS:
        raise refusal(
            f"{tree.word}() can't be used here. Arithmetic may hold {', '.join(FUNCTIONS)}, "
            f"as.Date and is.na, and a whole term or target {WHOLE_TERMS}."
        )
    elif tree.is_operator("&", "|") and any(part.kind == "number" for part in tree.parts):
        raise refusal(f"{tree.spelled()} joins a bare number. List values as in stage %in% c(1,2).")
    elif tree.is_operator("-") and re.fullmatch(r"\d{4}-\d\d-\d\d", str(tree)):
        raise refusal(f"{tree} would be a subtraction. Put a date in quotes, as in '{tree}'.")
    elif tree.is_operator("||"):
        raise refusal(f"{tree.spelled()} needs a single |.")
    elif tree.kind == "call":
        for part in _operands(tree):
            yield from columns_in(part)
    elif tree.kind in ("number", "brackets") or tree.is_operator(*(s for s, _ in OPERATORS)):
        for part in tree.parts:
            yield from columns_in(part)
    else:
        raise refusal(
            f"{tree} is no arithmetic. Use numbers, columns, + - * / ^, and conditions such as "
            "age > 65 & arm == 'treated'."
        )


def _operands(tree: Tree) -> list[Tree]:
    """Of a function, in the order of its parameters."""
    if tree.kind != "call":
        return list(tree.parts)
    given = arguments(tree, *(names := PARAMETERS.get(tree.word, ("x",))))
    return [given[name] for name in names]


def subtracted_in(tree: Tree) -> Iterator[str]:
    """The columns that follow a minus sign, as the start of a span of time does."""
    if tree.is_operator("-") and len(tree.parts) == 2:
        yield from columns_in(tree.parts[1])
    for part in tree.parts:
        yield from subtracted_in(part)


def is_condition(tree: Tree) -> bool:
    if tree.kind in ("brackets", "keyword") or tree.is_call("I"):
        return is_condition(tree.parts[0])
    return tree.is_operator(*COMPARISONS, "!", "&", "|", "%in%") or tree.is_call("is.na")


def evaluate(tree: Tree, cells: Cells | None, is_summed: bool = False) -> Any:
    """For a tree that `columns_in` has accepted. One that names no column needs no `cells`."""
    if tree.kind == "name" and tree.word in CONSTANTS:
        return CONSTANTS[tree.word]
    if tree.kind == "number":
        return float(tree.word)
    if cells and tree.kind == "name":
        return cells.numbers(tree.word, is_summed)
    if cells and (match := _level_test(tree)):
        return cells.equal(*match) if tree.word == "==" else _not(cells.equal(*match))
    if cells and (dated := date_test(tree)):
        sides = [cells.dates(p.word) if p.kind == "name" else dated[1] for p in tree.parts]
        return OPERATORS[tree.word, 2](*sides)
    if tree.is_call("as.Date"):
        return _day(tree)
    if cells and tree.is_call("is.na"):
        return cells.missing(next(columns_in(tree))).astype(float)
    if tree.is_operator("%in%"):  # as in R, a missing cell is in no list
        return np.any([evaluate(test, cells) == 1 for test in membership(tree)], axis=0) * 1.0
    values = None
    if cells and tree.is_operator("-", *COMPARISONS) and _are_two_columns(tree.parts):
        values = cells.days(*(part.word for part in tree.parts))
    is_summed = tree.is_operator("+", "-") if tree.kind == "operator" else is_summed
    values = values or [evaluate(part, cells, is_summed) for part in _operands(tree)]
    if tree.kind in ("brackets", "keyword"):
        return values[0]
    with np.errstate(all="ignore"):  # the reader refuses what isn't finite, with its line
        if tree.kind == "call":
            return FUNCTIONS[tree.word](*values)
        return OPERATORS[tree.word, len(values)](*values)


def _are_two_columns(parts: tuple[Tree, ...]) -> bool:
    return len(parts) == 2 and all(p.kind == "name" and p.word not in CONSTANTS for p in parts)


def _level_test(tree: Tree) -> tuple[str, str] | None:
    """The column and the level, of a condition such as arm == 'treated'."""
    words = {part.kind: part.word for part in tree.parts}
    is_test = tree.is_operator("==", "!=") and words.keys() == {"name", "text"}
    return (words["name"], words["text"]) if is_test else None


def date_test(tree: Tree) -> tuple[str, float] | None:
    """The column and the day, of seen >= '2020-01-01' or of seen - as.Date('2020-01-01')."""
    if not (tree.is_operator("-", *COMPARISONS) and len(tree.parts) == 2) or _level_test(tree):
        return None
    for column, day in (tree.parts, tree.parts[::-1]):
        if column.kind == "name" and (day.kind == "text" or day.is_call("as.Date")):
            return column.word, _day(day)
    return None


def _day(tree: Tree) -> float:
    """Since 1970."""
    text = arguments(tree, "x")["x"] if tree.kind == "call" else tree
    try:
        return float((date.fromisoformat(text.word) - date(1970, 1, 1)).days)
    except ValueError:
        raise refusal(
            f"{tree} is no date. Write one as '2024-12-31'. A column of dates needs no as.Date(), "
            "and levels are compared by == or %in%."
        ) from None


def membership(tree: Tree) -> list[Tree]:
    """The conditions of which x %in% c(...) needs one."""
    return [operation("==", tree.parts[0], value) for value in listed_values(tree.parts[1])]


def listed_values(tree: Tree) -> list[Tree]:
    """The texts or numbers of c(...), seq(from, to, by), from:to, or of a lone value."""
    if tree.is_call("c") or tree.kind == "brackets":
        return [value for part in tree.parts for value in listed_values(part)]
    if tree.kind == "text":
        return [tree]
    if not (tree.is_operator(":") or tree.is_call("seq")):
        return [Tree("number", f"{constant(tree):.15g}")]
    given = arguments(tree, "from", "to", optional=("by",))
    first, last = constant(given["from"]), constant(given["to"])
    step = constant(given["by"]) if "by" in given else 1
    if not (step > 0 and 0 <= (last - first) / step < MOST_LISTED):
        raise refusal(f"{tree} must count upwards, and through at most {MOST_LISTED:,} values.")
    return [Tree("number", f"{v:.12g}") for v in np.arange(first, last + step * 1e-9, step)]


def constant(tree: Tree) -> float:
    if list(columns_in(tree)):
        raise refusal(f"{tree} must be a number, or a level in quotes, as in c(40,60) or c('a').")
    return float(evaluate(tree, None))
