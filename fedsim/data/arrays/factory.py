"""The user's own data sets, which a function of theirs gives."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.base.errors import NO_MEMORY, InputError, listed
from fedsim.base.settings import Name, locate
from fedsim.data.arrays import common
from fedsim.data.arrays.npz import PARTS, new_source, open_new
from fedsim.data.source import Source
from fedsim.data.spelling import repeat_ids, spell
from fedsim.data.tables.target import TaskName

PART_NAMES = {*PARTS, "val", "valid", "validation"}


class Piece(NamedTuple):
    """One data set of those that a factory gives."""

    client: str | None
    is_test: bool
    name: str  # for a message
    data: Any


@dataclass(kw_only=True)
class TorchData(common.ArrayReader):
    """The keys are explained in conf/data/torch.yaml."""

    factory: Name | None  # None on the server of a cluster
    task: TaskName

    @property
    def reading_keys(self) -> set[str]:
        return super().reading_keys | {"split_seed"}  # it seeds the factory

    def load(self) -> Source:
        # Here, so that checking a config doesn't import torch.
        from fedsim.data.arrays import items
        from fedsim.data.arrays.items import seeded_draws

        if self.factory is None:
            raise InputError("data.factory has no value. Add data.factory=module.function.")
        name = f"{self.factory}()"
        with _users_code(f"data.factory={self.factory}"):
            factory = locate(self.factory, "data.factory")
            if not callable(factory):
                raise InputError(f"data.factory={self.factory} is no function. Name one.")
            # Seeded after the import, which happens only once in a process.
            with seeded_draws(self.split_seed):
                pieces = [
                    piece._replace(data=items.checked(piece.data, piece.name))
                    for piece in _pieces(factory(), name)
                ]
                reader = items.Reader(name, sum(items.length(piece.data) for piece in pieces))
                read = []
                for piece in pieces:
                    with _users_code(f"Reading {piece.name}"):
                        read.append(piece._replace(data=reader.blocks(piece.data, piece.name)))
        return self._source(read, name, reader.warnings)

    def _source(self, pieces: list[Piece], name: str, warnings: list[str]) -> Source:
        """Each piece's data are now blocks of rows."""
        if empty := [piece.name for piece in pieces if not piece.data]:
            warnings = [*warnings, f"These have no rows, and are left out: {listed(empty)}."]
        pieces = [piece for piece in pieces if piece.data]
        if all(piece.is_test for piece in pieces):
            raise InputError(f"{name} has no rows to train on. Check data.factory.")
        inputs, targets = [], []
        for piece in pieces:
            x, y = (np.concatenate(blocks) for blocks in zip(*piece.data, strict=True))
            piece.data.clear()  # or all rows would be held a third time
            inputs.append(common.as_given(x, piece.name))
            targets.append(common.targets(y, len(x), f"{piece.name}, y"))
        labels, doubts = common.as_labels(np.concatenate(targets), self.task, name)
        sizes = [len(x) for x in inputs]
        clients = [piece.client for piece in pieces if piece.client is not None]
        if 0 < len(clients) < len(pieces):
            raise InputError(f'{name} names clients in only one of "train" and "test". Use both.')
        is_test = np.repeat([piece.is_test for piece in pieces], sizes)
        return Source(
            x=common.join_inputs(inputs, name),
            y=labels,
            client=repeat_ids(clients, sizes) if clients else None,
            is_test=is_test if is_test.any() else None,
            warnings=warnings + doubts,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        archive = open_new(path, {})
        x, name, part = archive.new_inputs()
        return new_source(archive, common.as_given(x, name), part, self.task)


def _pieces(given: object, name: str) -> Iterator[Piece]:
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
def _users_code(doing: str) -> Iterator[None]:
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
            f"{doing} raised {type(error).__name__}: {error}{where}. Correct that code; the "
            "factory is called with no arguments."
        ) from error
