"""Text that any terminal can show, and that gives it no commands."""

import codecs
import io
import re
import sys
import unicodedata
from typing import TextIO

CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
SPELLING = "fedsim.spelling"  # the name of a handler of encoding errors
SIGNS = {"−": "-", "×": "x", "±": "+/-", "≥": ">=", "≤": "<=", "≈": "~", "…": "...", "\ufffd": "?"}


def printable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return CONTROL.sub("\ufffd", text).encode(encoding, SPELLING).decode(encoding)


def accept_all_characters() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=SPELLING)


def write_data(text: str) -> None:
    """A file or a pipe gets the values as they are, in UTF-8 like every CSV file of ours."""
    if sys.stdout.isatty():
        text = printable(text, sys.stdout)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=SPELLING)
    sys.stdout.write(text)


def _spell(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character = error.object[error.start]
    greek = re.fullmatch(r"GREEK SMALL LETTER (\w+)", unicodedata.name(character, ""))
    spelled = greek[1].lower() if greek else SIGNS.get(character, ascii(character)[1:-1])
    return spelled, error.start + 1


codecs.register_error(SPELLING, _spell)
