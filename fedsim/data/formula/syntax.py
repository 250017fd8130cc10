"""From a formula's text to its tree, with R's precedence."""

import re
from typing import NamedTuple

from fedsim.base.errors import InputError

MOST_CHARACTERS = 4_000
TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
    | (?P<name>(?!\d)[\w.]+) | `(?P<quoted>[^`]+)` | (?P<text>'[^']*'|"[^"]*")
    | (?P<sign>\*\*|\|\||[<>=!]=|[-+*/:^~|&!<>(),=])
    )""",
    re.VERBOSE,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
BINDING = {"~": 1, "|": 2, "||": 2, "&": 3} | dict.fromkeys(COMPARISONS, 5)
BINDING |= {"+": 6, "-": 6, "*": 7, "/": 7, ":": 8, "^": 10}
UNARY = {"!": 4, "+": 9, "-": 9}


class Tree(NamedTuple):
    kind: str  # name, number, text, call, keyword, brackets or operator
    word: str
    parts: tuple["Tree", ...] = ()

    def __str__(self) -> str:
        parts = list(map(str, self.parts))
        if self.kind in ("call", "brackets"):
            return f"{self.word}({','.join(parts)})"
        if self.kind == "text":
            return f"'{self.word}'"
        if self.kind == "keyword":
            return f"{self.word}={parts[0]}"
        return self.word.join(parts) if len(parts) == 2 else self.word + "".join(parts)

    def is_operator(self, *signs: str) -> bool:
        return self.kind == "operator" and self.word in signs


def refusal(problem: str) -> InputError:
    return InputError(f"data.formula: {problem}")


def arguments(call: Tree, *names: str) -> dict[str, Tree]:
    """By R's rule: those with keywords first, and the rest in order."""
    found = {part.word: part.parts[0] for part in call.parts if part.kind == "keyword"}
    rest = (part for part in call.parts if part.kind != "keyword")
    found |= zip((name for name in names if name not in found), rest, strict=False)
    if len(call.parts) != len(names) or found.keys() != set(names):
        raise refusal(f"{call} must have the form {call.word}({', '.join(names)}).")
    return found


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
            if rest.startswith("%in%"):
                fix = "Compare with each value in turn, as in I(stage == 'II' | stage == 'III')."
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
        right = _expression(tokens, UNARY["-"] if sign == "^" else BINDING[sign])
        left = Tree("operator", sign, (left, right))
    return left


def _operand(tokens: list[Tree]) -> Tree:
    for sign, binding in UNARY.items():
        if _takes(tokens, sign):
            return Tree("operator", sign, (_expression(tokens, binding),))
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
    return refusal(
        f"{where}. Write it as in y ~ age * sex + log(dose), with backticks around a name that "
        "holds spaces."
    )
