"""Keeping the spelling of a command's words, through Hydra and up to their keys' types."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import GenericAlias
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.grammar.gen.OverrideLexer import InputStream, Token  # type: ignore[attr-defined]
from hydra.grammar.gen.OverrideLexer import OverrideLexer as Lexer

from fedsim.base import written
from fedsim.base.errors import InputError
from fedsim.base.settings import allow_imports, locate

OPENING = (Lexer.BRACKET_OPEN, Lexer.BRACE_OPEN, Lexer.POPEN)
CLOSING = (Lexer.BRACKET_CLOSE, Lexer.BRACE_CLOSE, Lexer.PCLOSE)
VALUES: dict[int, Callable[[str], object]] = {
    Lexer.INT: int,
    Lexer.FLOAT: float,
    Lexer.BOOL: lambda text: text.lower() == "true",
    Lexer.NULL: lambda text: None,
}
BEGINS_A_WORD = re.compile(r"[+~]*[\w.:/@-]+=")
IN_A_KEY = re.compile(r"_fedsim_((?:[0-9a-f]{2})+)_")


def split(text: str) -> list[str]:
    """As a shell would, except that backslashes stay, as a Windows path needs."""
    pieces = shlex.shlex(text, posix=True)
    pieces.whitespace_split, pieces.commenters, pieces.escape = True, "", ""
    words: list[str] = []
    try:
        for piece in (piece for piece in pieces if piece != "\\"):  # that one continues a line
            if words and words[-1].endswith("\\") and not BEGINS_A_WORD.match(piece):
                words[-1] += f" {piece}"  # Hydra reads the escaped space
            else:
                words.append(piece)
    except ValueError:
        raise InputError(f"A quote isn't closed in {text}. Close it, or give a list.") from None
    return words


def quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def as_key(name: str) -> str:
    """A column's name as part of a key, where Hydra takes no dot, space or accent."""
    if re.fullmatch(r"[\w-]+", name, re.ASCII):
        return name
    return f"_fedsim_{name.encode(errors='surrogatepass').hex()}_"


def from_keys(text: str) -> str:
    return IN_A_KEY.sub(lambda found: bytes.fromhex(found[1]).decode(errors="surrogatepass"), text)


def marked(word: str, is_option: bool = False) -> str:
    """A KEY=VALUE word, with marks where Hydra would respell it. An option's name is only text."""
    if word.startswith("~"):
        return word
    key, _, value = word.partition("=")
    pieces = []
    for tokens, end, within, is_key in _parts(value):
        text = "".join(token.text for token in tokens)
        solid = [token for token in tokens if token.type != Lexer.WS]
        if len(solid) == 1 and solid[0].type in VALUES and set(within) <= {"[", "{", "choice"}:
            text = _marked_value(solid[0], bool(within), is_key, is_option)
        elif all(token.type != Lexer.QUOTED_VALUE for token in tokens):
            text = text.replace("\\\\", "\\\\" * 2)  # Hydra would make one of two
        pieces.append(text + end)
    return f"{key}={''.join(pieces)}"


def unmarked(word: str) -> str:
    """For showing a word that Hydra gives back."""
    word = re.sub(r"\\([{}:,])", r"\1", word)
    return from_keys(re.sub(f'"?{written.MARK.pattern}"?', r"\1", word))


def _marked_value(token: Token, is_inside: bool, is_key: bool, is_option: bool) -> str:
    text: str = token.text
    if text == "null" and not is_inside:
        return text
    if is_option:
        return quoted(text)
    if (mark := written.mark(text, VALUES[token.type](text))) is None:
        return text
    return re.sub(r"[{}:,]", r"\\\g<0>", mark) if is_key else quoted(mark)  # a key takes no quotes


def choices(value: str) -> list[str]:
    """The values of a,b,c, each as it is typed."""
    found = [""]
    for tokens, end, within, _ in _parts(value):
        found[-1] += "".join(token.text for token in tokens)
        if end.strip() == "," and not within:
            found.append("")
        else:
            found[-1] += end
    return [text.strip() for text in found]


def _parts(value: str) -> Iterator[tuple[list[Token], str, list[str], bool]]:
    """Each run of tokens, the sign after it, what encloses it, and whether it is a dict's key."""
    lexer = Lexer(InputStream(value))
    lexer.mode(Lexer.VALUE_MODE)
    tokens: list[Token] = []
    within: list[str] = []
    is_key = False
    for token in lexer.getAllTokens():
        if token.type not in (*OPENING, *CLOSING, Lexer.COMMA, *[Lexer.COLON] * is_key):
            tokens.append(token)
            continue
        yield tokens, token.text, list(within), is_key
        if token.type in OPENING:  # a function goes by its name
            within.append(tokens[-1].text if token.type == Lexer.POPEN else token.text.strip())
        elif token.type in CLOSING:
            within.pop()
        tokens = []
        is_key = token.type in (Lexer.BRACE_OPEN, Lexer.COMMA) and within[-1:] == ["{"]
    yield tokens, "", within, False


def settled(tree: dict[str, Any]) -> dict[str, Any]:
    """A composed config without its marks."""
    kinds = {key: _kinds(tree, key) for key, value in tree.items() if written.has_marks(value)}
    return written.settled(tree, kinds)


def _kinds(tree: dict[str, Any], key: str) -> Any:
    if not isinstance(block := tree.get(key), dict):
        from fedsim.config.config import RunSettings  # it loads Flower

        return written.fields(RunSettings).get(key, Any)
    if key == "compare":  # its lines are words, whose lists hold choices
        each = {line: kind_of(tree, str(line).rpartition(":")[2]) for line in block}
        return {line: GenericAlias(list, kind) for line, kind in each.items()}
    allow_imports(str(tree.get("workdir", Path.cwd())))
    kinds: dict[str, Any] = {}
    for half in (block, block.get("client")):
        with suppress(InputError, TypeError, ValueError):  # the config's check says what is wrong
            if isinstance(half, dict):
                kinds |= written.fields(locate(half.get("_target_"), key))
    return kinds


def kind_of(tree: dict[str, Any], key: str) -> Any:
    """The declared type of a key such as `out` or `data.path`."""
    group, _, name = key.partition(".")
    kind = Any if group == "compare" else _kinds(tree, group)
    return kind.get(name, Any) if isinstance(kind, dict) else kind
