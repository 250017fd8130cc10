"""The user's own data sets, which a function of theirs gives."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.base import given
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Name, locate
from fedsim.data.arrays import common
from fedsim.data.arrays.npz import new_source, open_new
from fedsim.data.lazy import Laziness, is_wanted
from fedsim.data.source import Source
from fedsim.data.spelling import repeat_ids
from fedsim.data.tables.target import TaskName

if TYPE_CHECKING:
    from fedsim.data.arrays.items import Numbered, Piece


@dataclass(kw_only=True)
class TorchData(common.ArrayReader):
    """The keys are explained in conf/data/torch.yaml."""

    factory: Name | None  # None on the server of a cluster
    task: TaskName
    lazy: Laziness = "auto"
    workers: common.Workers = 0

    @property
    def reading_keys(self) -> set[str]:
        return super().reading_keys | {"split_seed"}  # it seeds the factory

    def load(self) -> Source:
        # Here, so that checking a config doesn't import torch.
        from fedsim.data.arrays import items

        if self.factory is None:
            raise InputError("data.factory has no value. Add data.factory=module.function.")
        name = "data" if self.factory == given.DATA else f"{self.factory}()"
        with items.users_code(f"data.factory={self.factory}"):
            factory = locate(self.factory, "data.factory")
            if not callable(factory):
                raise InputError(f"data.factory={self.factory} is no function. Name one.")
            # Seeded after the import, which happens only once in a process.
            with items.seeded_draws(self.split_seed):
                pieces = [
                    piece._replace(data=items.checked(piece.data, piece.name))
                    for piece in items.pieces_of(factory(), name)
                ]
                reader = items.Reader(name, sum(items.length(piece.data) for piece in pieces))
                rows = items.Numbered(pieces, reader)
                if self._is_lazy(rows):
                    x, targets = rows.lazily(self.workers)
                else:
                    x, targets = items.held(pieces, reader, name)
        return self._source(pieces, x, targets, name, reader.warnings)

    def _is_lazy(self, rows: "Numbered") -> bool:
        obstacle = None if self.lazy is False else rows.obstacle()
        if self.lazy is True and obstacle:
            raise InputError(f"data.lazy=true can't be, as {obstacle}. Leave data.lazy out.")
        return self.lazy is not False and not obstacle and is_wanted(self.lazy, *rows.size())

    def _source(
        self,
        pieces: list["Piece"],
        x: Any,
        targets: list[np.ndarray],
        name: str,
        warnings: list[str],
    ) -> Source:
        """There are `targets` for each piece."""
        if empty := [piece.name for piece, y in zip(pieces, targets, strict=True) if not len(y)]:
            warnings = [*warnings, f"These have no rows, and are left out: {listed(empty)}."]
        kept = [(piece, y) for piece, y in zip(pieces, targets, strict=True) if len(y)]
        pieces, sizes = [piece for piece, _ in kept], [len(y) for _, y in kept]
        if all(piece.is_test for piece in pieces):
            raise InputError(f"{name} has no rows to train on. Check data.factory.")
        if x.dtype.names and (self.scale != "none" or self.transform):
            raise InputError(
                "Rows of several tensors take no data.scale or data.transform. Drop it."
            )
        y = np.concatenate([common.targets(y, len(y), f"{piece.name}, y") for piece, y in kept])
        are_tokens = self.task == "auto" and x.dtype.names and y.ndim > 1 and y.dtype.kind == "i"
        labels, doubts = common.as_labels(y, "classification" if are_tokens else self.task, name)
        clients = _clients(pieces, name)
        is_test = np.repeat([piece.is_test for piece in pieces], sizes)
        return Source(
            x=x,
            y=labels,
            client=repeat_ids(clients, sizes) if clients else None,
            is_test=is_test if is_test.any() else None,
            warnings=warnings + doubts,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        archive = open_new(path, {})
        x, name, part = archive.new_inputs()
        return new_source(archive, common.as_given(x, name), part, self.task)


def _clients(pieces: list["Piece"], name: str) -> list[str]:
    """For each piece, or none. A central test set is a client of its own, who never trains."""
    named = {piece.client for piece in pieces} - {None}
    if named and any(piece.client is None and not piece.is_test for piece in pieces):
        raise InputError(f'{name} names clients in "test" but not in "train". Name them in both.')
    central = next(each for n in count() if (each := "test" + "_" * n) not in named)
    return [piece.client or central for piece in pieces] if named else []
