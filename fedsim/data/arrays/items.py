"""From torch data sets, or (x, y) pairs, to arrays. Several tensors a row make a record."""

import pickle
import random
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fedsim.base import randomness
from fedsim.base.errors import NO_MEMORY, InputError, listed
from fedsim.data import limits
from fedsim.data.arrays.common import as_given, join_inputs, rows_of
from fedsim.data.arrays.fetching import Fetcher
from fedsim.data.arrays.npz import PARTS
from fedsim.data.spelling import spell

# -- The global generators, from which a user's own data set may draw.


def seeded_draws(seed: int) -> AbstractContextManager[None]:
    """Python's, NumPy's and torch's generators follow the seed for a while, and are put back."""
    return randomness.all_globals(randomness.generator(seed, "data set"))


def draw_state() -> bytes:
    """It changes with every draw."""
    others = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes() + others


# -- Gathering the items.

BLOCK = 1_024  # rows that are stacked together, as a small array costs more than its numbers
Pair = tuple[np.ndarray, np.ndarray]
TARGETS = ("labels", "label")  # among the keys of a row
MOST_WHOLE = 2**24  # in one of several tensors, which travel together as float32
ARRAYS = (np.ndarray, torch.Tensor)
FORMS = "Give a Dataset, an (x, y) pair, or a dict from each client's name to one of those."
DRAWS = (
    "The data set draws random numbers as it is read, but each row is read only once, so all "
    "rounds see one draw. Put augmentation in data.transform, which draws afresh each time."
)
PICTURES = (
    "The data set gives PIL images, which are taken as (channels, height, width) with values "
    "from 0 to 255. For values from 0 to 1, give the data set the transform ToTensor()."
)


def checked(data: Any, name: str) -> Any:
    """A tuple if it is an (x, y) pair, and otherwise a data set."""
    if type(data) is TensorDataset and len(data.tensors) == 2:
        return data.tensors
    if isinstance(data, DataLoader):
        raise InputError(f"{name} is a DataLoader. Give its .dataset, as the run makes batches.")
    if isinstance(data, list | tuple) and any(isinstance(part, Dataset) for part in data[:2]):
        raise InputError(
            f"{name} is a {type(data).__name__} of data sets. For clients, give a dict such as "
            'dict(enumerate(sets)). For training and test rows, give {"train": ..., "test": ...}.'
        )
    if isinstance(data, list) and len(data) == 2 and all(isinstance(p, ARRAYS) for p in data):
        data = tuple(data)
    if isinstance(data, tuple):
        if len(data) != 2:
            raise InputError(f"{name} is a tuple of {len(data)} parts. {FORMS}")
        sizes = [len(part) if _has_rows(part) else None for part in data]
        if None in sizes or sizes[0] != sizes[1]:
            x, y = ("no" if size is None else f"{size:,}" for size in sizes)
            raise InputError(f"{name} has {x} rows in x and {y} in y. Give one x and one y a row.")
        return data
    is_whole_array = isinstance(data, str | Mapping) or hasattr(data, "__array__")
    if is_whole_array or not (isinstance(data, Iterable) or is_indexed(data)):
        lacking = " with no __len__" if isinstance(data, Dataset) else ""
        raise InputError(f"{name} is of type {type(data).__name__}{lacking}. {FORMS}")
    return data


def length(data: Any) -> int:
    """Of what `checked` gives. It is 0 for a stream that doesn't say."""
    if isinstance(data, tuple):
        return len(data[0])
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return 0


def _has_rows(part: object) -> bool:
    is_sized = isinstance(part, Sized) and not isinstance(part, str | Mapping)
    return is_sized and getattr(part, "ndim", 1) > 0


def is_indexed(data: object) -> bool:
    has_both = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return has_both and not isinstance(data, IterableDataset)


class Reader:
    """Reads data sets whose rows must all be alike, and must fit in memory together."""

    def __init__(self, name: str, expected_rows: int) -> None:
        self._name, self._expected, self._rows = name, expected_rows, 0
        self._shapes: dict[str, object] = {}
        self.warnings: list[str] = []

    def blocks(self, data: Any, name: str) -> list[Pair]:
        """The rows of what `checked` gives, some at a time."""
        if isinstance(data, tuple):
            if not len(data[0]):
                return []
            if all(hasattr(part, "__array__") and not _has_objects(part) for part in data):
                x, y = (self._array(part, name) for part in data)
                self._admit((x[0], y[0]), name, len(x))
                return [(x, y)]
            data = zip(*data, strict=True)
        before, blocks = draw_state(), list(self._stacked(data, name))
        if draw_state() != before or (blocks and self._varies(data, blocks[0], name)):
            self._warn(DRAWS)
        return blocks

    def _stacked(self, data: Any, name: str) -> Iterator[Pair]:
        items = (data[index] for index in range(len(data))) if is_indexed(data) else data
        place, rows = rows_of(name), []
        for index, item in enumerate(items):
            rows.append(self.row(item, place(index)))
            self._admit(rows[-1], place(index), 1)
            if len(rows) == BLOCK:
                yield _stack(rows)
                rows = []
        if rows:
            yield _stack(rows)

    def _varies(self, data: Any, first: Pair, name: str) -> bool:
        """A data set may draw from a generator of its own."""
        if not is_indexed(data):
            return False
        again = self.row(data[0], name)[0]
        return again.astype(first[0].dtype).tobytes() != first[0][0].tobytes()

    def row(self, item: object, place: str) -> Pair:
        """Copies, as a data set may fill the same buffer again."""
        x, y = _inputs_and_target(item, place)
        inputs = self._record(x, place) if _is_several(x) else self._array(x, place).copy()
        return inputs, self._array(y, place).copy()

    def _record(self, x: Any, place: str) -> np.ndarray:
        parts = {}
        for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
            array = self._array(value, place)
            if array.dtype.kind in "US":
                self._warn(f"The rows' {key} is text, and is not given to the module.")
                continue
            if array.dtype.kind in "iu" and np.abs(array).max(initial=0) >= MOST_WHOLE:
                raise InputError(f"{place}: {key} passes {MOST_WHOLE:,}. Renumber it, or drop it.")
            kind = "f" if isinstance(value, Image.Image) else array.dtype.kind
            parts[str(key)] = array.astype({"f": "f4", "b": "?"}.get(kind, "i8"))
        if not parts:
            raise InputError(f"{place} has no numbers as inputs. Tokenize it, or use data=text.")
        fields = [(name, array.dtype, array.shape) for name, array in parts.items()]
        return np.array(tuple(parts.values()), fields)

    def _array(self, value: Any, place: str) -> np.ndarray:
        if isinstance(value, Image.Image):
            self._warn(PICTURES)
            pixels = np.asarray(value.convert("RGB") if value.mode == "P" else value)
            return np.atleast_3d(pixels).transpose(2, 0, 1)
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense()
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if _is_several(value):
            raise InputError(
                f"{place} holds a {type(value).__name__} of {len(value):,} arrays, in its target "
                "or in one of its inputs. Make those one tensor, as with torch.stack."
            )
        try:
            array = np.asarray(value)
        except ValueError:
            raise InputError(f"{place} holds lists of unequal length. Pad them to one.") from None
        if array.dtype.kind not in "fiubUS":
            raise InputError(
                f"{place} holds a value of type {type(value).__name__} that is no array of real "
                "numbers. Give a tensor, an array or a number; a label may be text."
            )
        return array

    def _admit(self, row: Pair, place: str, count: int) -> None:
        """So many more rows like this one."""
        if row[0].dtype.kind in "US":
            raise InputError(f"{place}: x is text. Turn it into token ids, or use data=text.")
        for role, values in zip("xy", row, strict=True):
            if (shape := _shape(values)) != (usual := self._shapes.setdefault(role, shape)):
                padding = "0" if role == "x" else "-100"
                raise InputError(
                    f"{place}: {role} has shape {shape}, but earlier rows have {usual}. Give all "
                    f"rows one shape: resize images, and cut sequences or pad them with {padding}."
                )
        self._rows += count
        fix = "To be read as it is needed, it must have a length, and draw no random numbers."
        limits.check_memory(self._name, max(self._rows, self._expected), row_bytes(row), fix)

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def _inputs_and_target(item: object, place: str) -> tuple[Any, Any]:
    if isinstance(item, list | tuple) and len(item) > 1:
        return item[0] if len(item) == 2 else dict(enumerate(item[:-1])), item[-1]
    if isinstance(item, Mapping):
        for key in filter(item.__contains__, TARGETS):
            return {name: item[name] for name in sorted(item) if name not in TARGETS}, item[key]
        raise InputError(
            f"{place} is a dict with the keys {listed(item)}. Add its target as `labels`."
        )
    found = (
        f"a {type(item).__name__} of {len(item)}"
        if isinstance(item, list | tuple)
        else f"of type {type(item).__name__}"
    )
    raise InputError(f"{place} is {found}. Make each item a pair (x, y), or a dict with `labels`.")


def row_bytes(row: Pair) -> int:
    return row[0].size * max(4, row[0].itemsize) + row[1].size * 8


def _is_several(value: object) -> bool:
    is_sequence = isinstance(value, list | tuple) and any(getattr(p, "ndim", 0) for p in value)
    return is_sequence or isinstance(value, Mapping)


def _shape(values: np.ndarray) -> object:
    names = values.dtype.names
    return {name: values[name].shape for name in names} if names else np.shape(values)


def _has_objects(part: Any) -> bool:
    """As a pandas column of text or of lists has, whose rows are read one by one."""
    return getattr(getattr(part, "dtype", None), "kind", "") == "O"


def _stack(rows: list[Pair]) -> Pair:
    return np.stack([x for x, _ in rows]), np.stack([y for _, y in rows])


# -- All the data sets, by part and by client, as one array of rows that is held or lazy.

PART_NAMES = {*PARTS, "val", "valid", "validation"}


class Piece(NamedTuple):
    """One data set of those that a factory gives."""

    client: str | None
    is_test: bool
    name: str  # for a message
    data: Any


def pieces_of(given: object, name: str) -> Iterator[Piece]:
    if not (isinstance(given, Mapping) and "train" in given and given.keys() <= PART_NAMES):
        yield from _by_client(given, name, is_test=False)
        return
    if others := sorted(given.keys() - set(PARTS)):
        raise InputError(
            f'{name} has the part {listed(others)}, but only "train" and "test" are taken. '
            "Rename it or leave it out; data.validation_fraction holds out validation rows."
        )
    for part in filter(given.__contains__, PARTS):
        yield from _by_client(given[part], f"{name}[{part!r}]", is_test=part == "test")


def _by_client(given: object, name: str, is_test: bool) -> Iterator[Piece]:
    if not isinstance(given, Mapping):
        yield Piece(None, is_test, name, given)
        return
    seen = {""}
    for key, data in given.items():
        if (client := spell(key)) in seen:
            raise InputError(f"{name}: the client name {key!r} is empty or repeated. Rename it.")
        seen.add(client)
        yield Piece(client, is_test, f"{name}[{key!r}]", data)


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if NO_MEMORY.search(str(error)):
            raise
        ours = str(Path(__file__).parents[2])
        frames = [f for f in traceback.extract_tb(error.__traceback__) if ours not in f.filename]
        own = [f for f in frames if "-packages" not in f.filename and "<" not in f.filename]
        where = "".join(f" ({f.filename}, line {f.lineno})" for f in (own or frames)[-1:])
        raise InputError(
            f"{doing} raised {type(error).__name__}: {error}{where}. Correct that code; a "
            "factory is called with no arguments."
        ) from error


def held(pieces: list[Piece], reader: Reader, name: str) -> tuple[Any, list[np.ndarray]]:
    """All the rows, and each piece's targets."""
    inputs, targets = [], []
    for piece in pieces:
        with users_code(f"Reading {piece.name}"):
            blocks = reader.blocks(piece.data, piece.name)
        targets.append(np.concatenate([y for _, y in blocks]) if blocks else np.empty(0))
        if blocks:
            inputs.append(as_given(np.concatenate([x for x, _ in blocks]), piece.name))
    return join_inputs(inputs, name) if inputs else None, targets


class Numbered:
    """The rows of all the pieces, each by its number."""

    def __init__(self, pieces: list[Piece], reader: Reader) -> None:
        self._pieces, self._reader = pieces, reader
        self._offsets = np.cumsum([0, *(length(piece.data) for piece in pieces)])

    def obstacle(self) -> str | None:
        """To reading a row again, and getting the same."""
        if not (all(is_indexed(piece.data) for piece in self._pieces) and self._offsets[-1]):
            return "a data set has no length, or no rows"
        firsts = np.unique(self._offsets)[:-1].tolist()
        with seeded_draws(0):  # so that the rows that are then held don't depend on this
            before = draw_state()
            same = all(self(row)[0].tobytes() == self(row)[0].tobytes() for row in firsts)
            return None if same and draw_state() == before else "a data set draws at random"

    def size(self) -> tuple[int, int]:
        """The number of rows, and the bytes of one."""
        return int(self._offsets[-1]), row_bytes(self(0))

    def lazily(self, workers: int) -> tuple[Any, list[np.ndarray]]:
        x, y = Fetcher(self, self.place, workers).scan(int(self._offsets[-1]))
        for index, each in enumerate(y):
            if each.shape != y[0].shape:
                raise InputError(f"{self.place(index)}: y has another shape. Pad it with -100.")
        return x, np.split(np.stack(y), self._offsets[1:-1])

    def __call__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        piece, row = self._find(index)
        with users_code(f"Reading {piece.name}"):
            data, place = piece.data, self.place(index)
            is_pair = isinstance(data, tuple)
            item = tuple(getattr(p, "iloc", p)[row] for p in data) if is_pair else data[row]
            x, y = self._reader.row(item, place)
        return np.asarray(as_given(x[None], piece.name, lambda _: place)[0]), y

    def place(self, index: int) -> str:
        piece, row = self._find(index)
        return rows_of(piece.name)(row)

    def _find(self, index: int) -> tuple[Piece, int]:
        number = int(np.searchsorted(self._offsets, index, side="right")) - 1
        return self._pieces[number], index - int(self._offsets[number])
