"""NumPy archives. Nothing is ever unpickled."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.settings import Name, unknown_key
from fedsim.data import limits
from fedsim.data.arrays import common
from fedsim.data.files import UNREADABLE, no_such_file, read_text
from fedsim.data.source import Source
from fedsim.data.tables.target import TaskName

PARTS = ["train", "test"]
Keys = Mapping[str, str | None]


class Archive:
    """An npz file, whose arrays are found by their role: x, y, client or is_test."""

    def __init__(self, path: Path, key: str, keys: Keys) -> None:
        if not path.is_file():
            raise no_such_file(path, key)
        self.path = path
        self.keys = keys
        try:
            with zipfile.ZipFile(path) as archive:
                sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        except UNREADABLE as error:
            raise InputError(f"{path} is not an npz file: {error}. Use numpy.savez.") from None
        limits.check_size(path, sum(sizes.values()), "bytes", limits.BYTES, "Take a sample.")
        self.names = [name.removesuffix(".npy") for name in sizes if name.endswith(".npy")]

    def find(self, role: str, part: str = "") -> str | None:
        """The array's name. The training part of x is x_train or train_x."""
        stem = self.keys.get(role) or role
        wanted = [f"{stem}_{part}", f"{part}_{stem}"] if part else [stem]
        if exact := self.keys.get(f"{role}_{part}"):
            wanted = [exact]
        matches = [name for name in self.names if name.lower() in map(str.lower, wanted)]
        return min(matches, key=lambda name: name not in wanted, default=None)

    def is_named(self, role: str) -> bool:
        return any(self.keys.get(key) for key in [role, *(f"{role}_{part}" for part in PARTS)])

    def has(self, role: str) -> bool:
        return any(self.find(role, part) for part in ["", *PARTS])

    def get(self, role: str, part: str = "") -> tuple[np.ndarray, str]:
        """The array, and what to call it in a message."""
        name = self.find(role, part)
        if name is None:
            key = f"{role}_{part}" if part else role
            wanted = self.keys.get(key) or key.replace(role, self.keys.get(role) or role, 1)
            raise InputError(
                f"{self.path} has no array {wanted}. Name the right one with data.keys.{key}=NAME. "
                + suggest(wanted, self.names)
            )
        label = f"{self.path}, array {name}"
        with _reading(label), np.load(self.path, allow_pickle=False) as archive:
            return archive[name], label

    def vector(self, role: str, sizes: dict[str, int]) -> np.ndarray:
        """Each row's value, from an array for each part or from one for all the rows."""
        if not any(self.find(role, part) for part in sizes) and self.find(role):
            sizes = {"": sum(sizes.values())}
        found = [(*self.get(role, part), rows) for part, rows in sizes.items()]
        check = common.targets if role == "y" else common.one_a_row
        parts = [check(array, rows, name) for array, name, rows in found]
        return common.join_inputs(parts, f"{self.path}, {role}")

    def inputs(self, shape: list[int] | None) -> tuple[np.ndarray, dict[str, int]]:
        """The rows, and the size of each part."""
        in_parts = self.keys.get("x_train") or (self.find("x", "train") and not self.find("x"))
        parts = ["train" if in_parts else ""]
        parts += ["test"] if self.find("x", "test") or self.keys.get("x_test") else []
        x, types = {}, []
        for part in parts:
            stored, name = self.get("x", part)
            x[part] = common.as_inputs(stored, name, shape)
            types.append(stored.dtype.name)
        if "uint8" in types and len(set(types)) > 1:
            raise InputError(
                f"{self.path} has training rows of type {types[0]} and test rows of {types[1]}, "
                "but only uint8 is divided by 255. Save both with one type."
            )
        return common.join_inputs(list(x.values()), self.path), {p: len(x[p]) for p in parts}

    def new_inputs(self) -> tuple[np.ndarray, str, str]:
        """The rows to predict, what to call them, and which part they are."""
        found = [part for part in ["", *PARTS] if self.find("x", part)]
        if "" not in found and len(found) > 1:
            raise InputError(
                f"{self.path} has training and test rows. Save the rows to predict as x."
            )
        part = found[0] if found else ""
        return *self.get("x", part), part


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (*UNREADABLE, ValueError, MemoryError) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{name} holds Python objects, which could run code when read. "
                "Save it as numbers or text, for example with .astype(str)."
            ) from None
        raise InputError(f"{name} can't be read: {error}. Save it again.") from None


def check_keys(keys: Keys, roles: list[str]) -> None:
    known = [*roles, *(f"{role}_{part}" for role in roles for part in PARTS if role != "is_test")]
    for key in keys:
        if key not in known:
            raise InputError(unknown_key("data.keys", key, known))


def read_client_file(path: Path, keys: Keys, sizes: dict[str, int]) -> pd.Categorical:
    """Ids in the order of the rows: an npz or npy file, or text with one id a line."""
    if not path.is_file():
        raise no_such_file(path, "data.client_file")
    if path.suffix.lower() == ".npz":
        archive = Archive(path, "data.client_file", keys)
        if not archive.is_named("client") and not archive.has("client"):
            for name in ["writer", "user", "site"]:
                if (named := Archive(path, "data.client_file", {"client": name})).has("client"):
                    return common.as_clients(named.vector("client", sizes))
        return common.as_clients(archive.vector("client", sizes))
    if path.suffix.lower() == ".npy":
        with _reading(path):
            ids = np.load(path, allow_pickle=False)
    else:
        ids = np.array(read_text(path).rstrip().split("\n"))
    return common.as_clients(common.one_a_row(ids, sum(sizes.values()), str(path)))


def new_source(archive: Archive, x: np.ndarray, part: str, task: TaskName) -> Source:
    """Rows to predict, with their labels and clients if the file has them."""
    y: np.ndarray | pd.Categorical = np.full(len(x), np.nan)
    if archive.find("y", part):
        with suppress(InputError):  # the labels may be placeholders
            y = common.as_labels(archive.vector("y", {part: len(x)}), task, archive.path)[0]
    ids = archive.vector("client", {part: len(x)}) if archive.find("client", part) else None
    return Source(x=x, y=y, client=None if ids is None else common.as_clients(ids))


def open_new(path: Path, keys: Keys) -> Archive:
    """The run's names apply where this file has them; otherwise the plain ones do."""
    trained = Archive(path, "FILE", keys)
    kept = {key: name for key, name in keys.items() if trained.has(key.split("_")[0])}
    return Archive(path, "FILE", kept)


@dataclass(kw_only=True)
class Npz(common.ArrayReader):
    """The keys are explained in conf/data/npz.yaml."""

    path: Path
    keys: dict[str, Name | None]
    shape: common.Shape | None
    task: TaskName
    client_file: Path | None

    def __post_init__(self) -> None:
        check_keys(self.keys, ["x", "y", "client", "is_test"])
        super().__post_init__()

    def load(self) -> Source:
        archive = Archive(self.path, "data.path", self.keys)
        x, sizes = archive.inputs(self.shape)
        y, warnings = common.as_labels(archive.vector("y", sizes), self.task, self.path)
        client = None
        if self.client_file:
            client = read_client_file(self.client_file, self.keys, sizes)
        elif archive.has("client") or archive.is_named("client"):
            client = common.as_clients(archive.vector("client", sizes))
        is_test = common.mark_test(list(sizes.values()))
        if is_test is None and (archive.find("is_test") or archive.is_named("is_test")):
            is_test = self._flags(archive.vector("is_test", {"": len(x)}))
        return Source(x=x, y=y, client=client, is_test=is_test, warnings=warnings)

    def _flags(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "US" or not np.isin(values, [0, 1]).all() or values.all():
            raise InputError(
                f"{self.path}: is_test has the values {listed(np.unique(values))}. "
                "Make it true for test rows and false for training rows."
            )
        return values.astype(bool)

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        archive = open_new(path, self.keys)
        x, name, part = archive.new_inputs()
        return new_source(archive, common.as_inputs(x, name, self.shape), part, self.task)
