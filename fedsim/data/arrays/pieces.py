"""A user's data sets, by part and by client, as one array of rows that is held or lazy."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.base.errors import NO_MEMORY, InputError, listed
from fedsim.data.arrays import common, items
from fedsim.data.arrays.fetching import Fetcher
from fedsim.data.arrays.npz import PARTS
from fedsim.data.spelling import spell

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


def held(pieces: list[Piece], reader: items.Reader, name: str) -> tuple[Any, list[np.ndarray]]:
    """All the rows, and each piece's targets."""
    inputs, targets = [], []
    for piece in pieces:
        with users_code(f"Reading {piece.name}"):
            blocks = reader.blocks(piece.data, piece.name)
        targets.append(np.concatenate([y for _, y in blocks]) if blocks else np.empty(0))
        if blocks:
            inputs.append(common.as_given(np.concatenate([x for x, _ in blocks]), piece.name))
    return common.join_inputs(inputs, name) if inputs else None, targets


class Numbered:
    """The rows of all the pieces, each by its number."""

    def __init__(self, pieces: list[Piece], reader: items.Reader) -> None:
        self._pieces, self._reader = pieces, reader
        self._offsets = np.cumsum([0, *(items.length(piece.data) for piece in pieces)])

    def obstacle(self) -> str | None:
        """To reading a row again, and getting the same."""
        if not (all(items.is_indexed(piece.data) for piece in self._pieces) and self._offsets[-1]):
            return "a data set has no length, or no rows"
        firsts = np.unique(self._offsets)[:-1].tolist()
        with items.seeded_draws(0):  # so that the rows that are then held don't depend on this
            before = items.draw_state()
            same = all(self(row)[0].tobytes() == self(row)[0].tobytes() for row in firsts)
            return None if same and items.draw_state() == before else "a data set draws at random"

    def size(self) -> tuple[int, int]:
        """The number of rows, and the bytes of one."""
        return int(self._offsets[-1]), items.row_bytes(self(0))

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
        return np.asarray(common.as_given(x[None], piece.name, lambda _: place)[0]), y

    def place(self, index: int) -> str:
        piece, row = self._find(index)
        return common.rows_of(piece.name)(row)

    def _find(self, index: int) -> tuple[Piece, int]:
        number = int(np.searchsorted(self._offsets, index, side="right")) - 1
        return self._pieces[number], index - int(self._offsets[number])
