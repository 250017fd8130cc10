"""Finding files, unpacking them, and turning their bytes into text."""

import bz2
import codecs
import gzip
import importlib
import io
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import IO

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

from fedsim.base import console
from fedsim.base.errors import InputError, listed, suggest
from fedsim.data import limits
from fedsim.data.spelling import tidy

# -- The files that a folder or a glob passes over, though they may be a site's.

RUN_FILES = {"config.yaml", "cohort.csv", "command.txt"}  # they mark fedsim's own folders


def first_files(folders: Iterable[Path], is_wanted: Callable[[Path], bool]) -> list[Path]:
    """One for each of the folders that has any, at any depth."""
    found = (_first_file(folder, is_wanted) for folder in sorted(folders))
    return [file for file in found if file is not None]


def _first_file(folder: Path, is_wanted: Callable[[Path], bool]) -> Path | None:
    for parent, folders, names in os.walk(folder):
        if not RUN_FILES.isdisjoint(names):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != ".")
        for name in sorted(names):
            if is_wanted(file := Path(parent, name)):
                return file
    return None


# -- Finding files, and unpacking them.

PACKED = {".gz", ".bz2", ".xz", ".zip"}
UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
NOTES = ("readme", "license", "licence")
WILDCARD = re.compile(r"[*?]|\[[^\]/]+\]")


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def import_extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{path} needs the {extra} extra: pip install 'flwr-fedsim[{extra}]'. "
            "Or save the table as CSV."
        ) from None


def find_files(
    path: Path, key: str, suffixes: Collection[str], originals: Collection[str] = ()
) -> tuple[list[Path], list[str]]:
    """The files that a file name, a folder or a glob stands for, and warnings of any left out.

    Of the `suffixes`, the `originals` yield to the others in a folder, which may be their exports.
    """
    if path.is_file():
        return [path], []
    if path.is_dir():
        visible = _visible_files(path, "*")
        files = [file for file in visible if _is_data(file, suffixes)]
        deeper = first_files(_visible_folders(path, "*"), lambda f: _is_data(f, suffixes, path))
        if not files:
            glob = f"**/*{deeper[0].suffix}" if deeper else "*.ext"
            raise InputError(
                f"{key}: the folder {path} has no file that ends in {listed(suffixes, most=20)}. "
                f"Name the files with a glob, such as {path / glob}."
            )
        others = [file.name for file in sorted(set(visible) - set(files))]
        warning = f"In {path}, these don't look like data and were not read: {listed(others)}."
        warnings = [warning] if others else []
        exports = [file for file in files if suffix(file) not in originals] or files
        if passed := [file.name for file in files if file not in exports]:
            warnings.append(
                f"In {path}, these were not read, as the other files may be their exports: "
                f"{listed(passed)}. To read them too, use a glob, such as {path / '*'}."
            )
        ending = exports[0].suffix if len({f.suffix for f in exports + deeper}) == 1 else ""
        return exports, warnings + _left_out_warnings(key, path, deeper, f"**/*{ending}")
    root, pattern = _split_glob(path)
    if not WILDCARD.search(pattern):
        raise no_such_file(path, key)
    try:
        files = _visible_files(root, pattern)
    except ValueError as error:
        raise InputError(f"{key}={path} is not a valid glob: {error}.") from None
    if not files:
        raise InputError(f"{key}: no file in {root} matches {pattern}. Check the pattern.")
    return files, _passed_by_glob(key, root, pattern, files, suffixes)


def _passed_by_glob(
    key: str, root: Path, pattern: str, files: list[Path], suffixes: Collection[str]
) -> list[str]:
    """Warnings of files that would match but for their depth or case, and of folders with none."""
    above, _, name = pattern.rpartition("/")
    folders, taken = _visible_folders(root, above) if above else [root], set(files)

    def nearly_matches(file: Path) -> bool:
        is_alike = fnmatchcase(file.name.lower(), name.lower())
        return is_alike and file not in taken and _is_data(file, suffixes, root)

    near = [f for folder in folders for f in _visible_files(folder, "*") if nearly_matches(f)]
    if "**" not in above:
        below = (each for folder in folders for each in _visible_folders(folder, "*"))
        near += first_files(below, nearly_matches)
        unmatched = set(folders) - {file.parent for file in files}
        near += first_files(unmatched, lambda file: _is_data(file, suffixes, root))
    wider = "**/" + (name if all(fnmatchcase(file.name, name) for file in near) else "*")
    return _left_out_warnings(key, root, sorted(set(near)), wider)


def _left_out_warnings(key: str, root: Path, files: list[Path], glob: str) -> list[str]:
    warning = (
        f"{key} leaves out {listed(file.relative_to(root) for file in files)}, in {root}. If a "
        f"site's rows are there, put them beside the others, or use a glob such as '{root / glob}'."
    )
    return [warning] if files else []


def _is_data(file: Path, suffixes: Collection[str], root: Path | None = None) -> bool:
    is_table = suffix(file) in suffixes and file.stem.lower() not in NOTES
    return is_table and not is_hidden(file.relative_to(root or file.parent))


def no_such_file(path: Path, key: str) -> InputError:
    if path.is_dir():
        return InputError(f"{key}: {path} is a folder. Name a file in it.")
    if not path.parent.is_dir():
        return InputError(
            f"{key}: there is no folder {path.parent} for {path.name}. Check the path."
        )
    nearby = [file.name for file in _visible_files(path.parent, "*")]
    hint = suggest(path.name, nearby) if nearby else "Check the path."
    return InputError(f"{key}: there is no file {path}. {hint}")


def is_many(path: Path) -> bool:
    """Whether `path` is a folder or a glob. It may be gone by the time that a run predicts."""
    if path.exists():
        return path.is_dir()
    return not path.suffix or bool(WILDCARD.search(_split_glob(path)[1]))


def client_names(files: list[Path], path: Path) -> list[str]:
    named: dict[str, Path] = {}
    for file in files:
        name = tidy(_client_name(file, path))
        if named.setdefault(name, file) != file:
            raise InputError(
                f"{named[name]} and {file} would both be client {name}. "
                "Rename one, or pick the files with a glob."
            )
    return list(named)


def _client_name(file: Path, path: Path) -> str:
    """What the wildcards of the glob `path` match in `file`, or else the file's stem."""
    stem = unpacked_name(file).stem
    pattern = "" if path.exists() else _split_glob(path)[1]
    wildcards = list(WILDCARD.finditer(pattern))
    if not wildcards:
        return stem
    root = _split_glob(path)[0]
    if "**" in pattern and file.is_relative_to(root):
        name = file.relative_to(root).as_posix()
    elif file.match(pattern):
        name = "/".join(file.parts[-len(Path(pattern).parts) :])
    else:
        return stem
    after = len(pattern) - wildcards[-1].end()
    end = len(name) - (after or len(file.name) - len(stem))
    return name[wildcards[0].start() : end] or stem


def _split_glob(path: Path) -> tuple[Path, str]:
    """The folder that exists is taken literally, whatever characters its name has."""
    root = next(parent for parent in path.parents if parent.is_dir())
    return root, path.relative_to(root).as_posix()


def _visible_files(root: Path, pattern: str) -> list[Path]:
    found = root.glob(pattern)
    return sorted(f for f in found if f.is_file() and not is_hidden(f.relative_to(root)))


def _visible_folders(root: Path, pattern: str) -> list[Path]:
    return [f for f in root.glob(pattern) if f.is_dir() and not is_hidden(f.relative_to(root))]


def is_hidden(path: Path) -> bool:
    system = ("__MACOSX", "Thumbs.db", "desktop.ini")
    hidden = any(part.startswith((".", "~$")) or part in system for part in path.parts)
    return hidden or path.name.endswith(("~", ".lock"))


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked. Its first bytes tell how it is packed, not its name."""
    fix = "Split it, or take a sample."
    try:
        limits.check_size(path, path.stat().st_size, "bytes", limits.BYTES, fix)
        data = path.read_bytes()
        stream = _unpacker(path, data)
        if stream is None:
            return data
        unpacked = io.BytesIO()
        while block := stream.read(2**24):
            unpacked.write(block)
            limits.check_size(path, unpacked.tell(), "bytes or more", limits.BYTES, fix)
        return unpacked.getvalue()
    except UNREADABLE as error:
        raise InputError(
            f"{path} can't be read: {error}. Check that it is complete and that you may read it."
        ) from None


def _unpacker(path: Path, data: bytes) -> IO[bytes] | io.BufferedIOBase | None:
    if data.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=io.BytesIO(data))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", data):
        return bz2.BZ2File(io.BytesIO(data))
    if data.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(io.BytesIO(data))
    if not data.startswith(b"PK\x03\x04"):
        return None
    archive = zipfile.ZipFile(io.BytesIO(data))
    if "[Content_Types].xml" in archive.namelist():  # a workbook
        return None
    members = [n for n in archive.namelist() if not n.endswith("/") and not is_hidden(Path(n))]
    if len(members) != 1:
        raise InputError(
            f"{path} holds {len(members)} files ({listed(members)}). "
            "Unpack it, and name the folder or one file."
        )
    return archive.open(members[0])


# -- Turning bytes into text.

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
