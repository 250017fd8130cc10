"""Turning bytes into text."""

import codecs
import math
from pathlib import Path

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.data.readers.files import read_bytes

UNMARKED = ["utf_16_le", "utf_16_be"]
UNICODE = ["utf_8", "utf_16", "utf_32", *UNMARKED]
# Left free to choose among all code pages, the library misreads small tables.
USUAL_PAGE = "cp1252"


def to_utf8(path: Path, data: bytes, encoding: str | None = None) -> tuple[bytes, list[str]]:
    """UTF-8 with Unix line ends, and warnings. `encoding` is for text that isn't Unicode."""
    warnings = []
    # ASCII is UTF-8 already, and a large file is spared a copy.
    if not data.isascii() or b"\0" in data:
        data, found = _recoded(path, data, encoding or USUAL_PAGE)
        if found not in UNICODE and encoding is None:
            warnings.append(
                f"{path} isn't Unicode, and is read as {found} (Western European). If its accents "
                "come out wrong, save it as UTF-8, or for a table set data.encoding."
            )
        if b"\0" in data:
            raise InputError(f"{path} is not text: it has zero bytes. Check the path and data=.")
    while data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removesuffix(b"\x1a"), warnings  # DOS's end-of-file mark


def read_text(path: Path) -> str:
    """For a file that isn't a table."""
    data, warnings = to_utf8(path, read_bytes(path))
    for message in warnings:
        console.warn(message)
    return data.decode()


def _recoded(path: Path, data: bytes, encoding: str) -> tuple[bytes, str]:
    try:
        page = iana_name(codecs.lookup(encoding).name, strict=False).replace("-", "_")
    except LookupError:
        raise InputError(f"data.encoding={encoding} is unknown. Try cp1250 or gbk.") from None
    # The library scores how unlike prose a text is. Tables of codes can pass any threshold.
    matches = from_bytes(
        data, cp_isolation=[*UNICODE, page], threshold=math.inf, preemptive_behaviour=False
    )
    # For the same reason its ranking can put a code page above valid UTF-8, or UTF-16 above both.
    # Real UTF-16 has zero bytes, in its digits and line ends.
    is_wide = b"\0" in data
    narrow = (m for name in ("utf_8", page) for m in matches if name in m.could_be_from_charset)
    match = matches.best() if is_wide else next(narrow, matches.best())
    if match is None or (match.encoding in UNMARKED and not is_wide):
        raise _refusal(path, data, encoding)
    return data if match.encoding == "utf_8" else str(match).encode(), match.encoding


def _refusal(path: Path, data: bytes, encoding: str) -> InputError:
    line = 1
    try:
        data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        line += data.count(b"\n", 0, getattr(error, "start", 0))
    return InputError(
        f"{path}, line {line}: this is neither UTF-8 nor {encoding} text. "
        "Save it as UTF-8, or for a table set data.encoding."
    )
