"""Files that are written whole or not at all, in forms that run no code when they are opened."""

import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pydantic_core
import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedsim.base import written
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError

# -- A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe.

FORMULA = re.compile(r"(?![+-](\d+\.?\d*)?$)[=+\-@\t\r]")
NEEDS_QUOTES = re.compile(r'[,"\n\r]')
MAY_NEED_CARE = re.compile(r'[,"\n\r=+\-@\t]')
BLOCK = 2**16  # cells that are spelled at once


def to_csv(table: pd.DataFrame) -> str:
    return "".join(in_pieces(table))


def in_pieces(table: pd.DataFrame) -> Iterator[str]:
    """A large table can be written without all of its text in memory."""
    columns = [column for _, column in table.items()]
    names = table.columns.tolist()
    usual = all(isinstance(name, str) for name in names) and all(map(_is_usual, columns))
    if usual and len(columns) > 1:  # alone, an empty cell must not make an empty line
        yield ",".join(_texts(names)) + "\n"
        yield from _blocks(columns)
        return
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(**{name: table[name].astype(object).map(_inert) for name in text})
    yield table.rename(columns=_inert).to_csv(index=False, lineterminator="\n")


def from_csv_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def _is_usual(column: pd.Series) -> bool:
    """Whether it is of a kind that we spell as pandas does, and several times as fast."""
    dtype = column.dtype
    return dtype.name.lower() in ("float64", "int64") or isinstance(dtype, pd.StringDtype)


def _blocks(columns: list[pd.Series]) -> Iterator[str]:
    arrays, step = [column.array for column in columns], max(1024, BLOCK // len(columns))
    for first in range(0, len(columns[0]), step):
        cells = [_cells(array[first : first + step]) for array in arrays]
        yield "\n".join(map(",".join, zip(*cells, strict=True))) + "\n"


def _cells(values: Any) -> list[str]:
    if isinstance(values.dtype, pd.StringDtype):
        return _texts(values.to_numpy(object, na_value="").tolist())
    missing = values.isna()
    numbers = values.to_numpy(float if values.dtype.kind == "f" else np.int64, na_value=0)
    # JSON has the same shortest digits as Python, but other ways with some exponents.
    cells = pydantic_core.to_json(numbers.tolist())[1:-1].decode().split(",")
    sizes = np.abs(numbers)
    for row in np.flatnonzero(((sizes >= 1e-9) & (sizes < 1e-4)) | ~(sizes < 1e15)).tolist():
        cells[row] = str(numbers[row].item())
    for row in np.flatnonzero(missing).tolist():
        cells[row] = ""
    return cells


def _texts(texts: list[str]) -> list[str]:
    if not MAY_NEED_CARE.search("".join(texts)):
        return texts
    return [
        '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text
        for text in map(_inert, texts)
    ]


def _inert(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and FORMULA.match(cell) else cell


# -- Writing, locking and reading back.

FORMAT = 1  # of the run folder and of everything in it
SLIM_FORMAT = 2  # of a model's file that leaves out what can be had from elsewhere
LEFTOVERS = (".*.part", ".tmp??????")  # our scratch files, and those of safetensors
RESTORE = "Restore it from a copy."


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path, which takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(f".{path.name}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException as error:
        with suppress(OSError):
            scratch.unlink()
        if isinstance(error, OSError) and error.errno:
            error.filename = str(path)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def remove_leftovers(folder: Path) -> None:
    """The scratch files of writes that a kill cut short. Nobody may be writing in `folder`."""
    for pattern in LEFTOVERS:
        for path in folder.rglob(pattern):
            if path.is_file():
                path.unlink()


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """`busy` is the message if another process has the lock."""
    lock = FileLock(path, timeout=0, mode=0o600)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(busy) from None
    try:
        yield
    finally:
        lock.release()


def read_yaml(path: Path) -> dict[str, Any]:
    """Without its format number. As in the rest of the config, 1e-5 is a number."""
    stored = marked_yaml(path)
    check_format(stored, path)
    return cast(dict[str, Any], written.settled(stored))


def marked_yaml(path: Path) -> Any:
    """For `written.settled`, where some of its values are names."""
    try:
        text = written.marked_yaml(read_text(path))
        return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except (UnicodeError, yaml.reader.ReaderError):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except PermissionError:
        raise unreadable(path) from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f', at or just before line {mark.line + 1}' if mark else ''}: "
            f"{getattr(error, 'problem', error)}. In YAML, indent with spaces, put a space after "
            "each colon, and put text with backslashes in single quotes."
        ) from None


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_secret(path: Path, content: bytes) -> None:
    """Only its owner can read it, at any moment."""
    with replacing(path) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(content)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.writelines(in_pieces(table))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    text = json.dumps(value, default=methodcaller("tolist"))  # of NumPy's arrays and numbers
    plain = json.loads(text, parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent, ensure_ascii=False)


def checksum(notes: dict[str, Any], arrays: Arrays) -> int:
    """Of plain values and arrays. It finds damage, and is no defence against forgery."""
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    value = zlib.crc32(json.dumps([notes, layout]).encode())
    for name in sorted(arrays):
        value = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, value)
    return value


def write_arrays(path: Path, arrays: Arrays, notes: dict[str, Any], format_: int = FORMAT) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    notes = {"format": format_, "checksum": checksum(notes, contiguous)} | notes
    with replacing(path) as scratch:
        try:
            save_file(contiguous, scratch, {"fedsim": json.dumps(notes)})
        except SafetensorError as error:  # it has the system's error only as text
            if not (found := re.search(r"(?:os error|code:) (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


def read_arrays(path: Path, fix: str = RESTORE) -> tuple[Arrays, dict[str, Any]]:
    with _opened(path, fix) as (file, notes):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        expected = notes.pop("checksum", None)  # earlier releases wrote none
        if expected is not None and expected != checksum(notes, arrays):
            raise ValueError("its checksum is wrong")
        return arrays, notes


def read_notes(path: Path) -> dict[str, Any]:
    """Without reading the arrays, and so unchecked."""
    with _opened(path, RESTORE) as (_, notes):
        return notes


@contextmanager
def _opened(path: Path, fix: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        path.open("rb").close()  # safetensors calls every file that it can't open missing
        with safe_open(path, "numpy") as file:
            notes = json.loads(file.metadata()["fedsim"])
            check_format(notes, path, SLIM_FORMAT)
            yield file, notes
    except InputError:
        raise
    except PermissionError:
        raise unreadable(path) from None
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). {fix}") from None


def unreadable(path: Path) -> InputError:
    return InputError(
        f"{path} can't be read: permission denied. Ask its owner for access, as by `chmod a+r`."
    )


def check_format(stored: Any, path: Path, latest: int = FORMAT) -> int:
    """Takes the format number out of `stored`."""
    found = stored.pop("format", None) if isinstance(stored, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{path} was not written by fedsim, or is damaged.")
    if found > latest:
        raise InputError(f"{path} has format {found}, from a later release. Upgrade fedsim.")
    return found
