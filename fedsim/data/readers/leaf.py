"""LEAF's JSON: {"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data.readers import arrays, tokens
from fedsim.data.readers.encoding import read_text
from fedsim.data.readers.files import find_files
from fedsim.data.readers.spelling import repeat_ids, spell, tidy
from fedsim.data.readers.target import TaskName
from fedsim.data.source import NO_LABEL, DataSettings, Source

FIRST_ROW = re.compile(r'"x"\s*:\s*\[\s*(?=[^\]\s])')


class User(NamedTuple):
    name: str
    place: str
    x: np.ndarray
    y: Any


@dataclass(kw_only=True)
class Leaf(DataSettings):
    """The keys are explained in conf/data/leaf.yaml."""

    path: Path
    test_path: Path | None
    shape: arrays.Shape | None
    task: TaskName

    def __post_init__(self) -> None:
        arrays.refuse_time_split(self)

    def load(self) -> Source:
        train_path, test_path = self.path, self.test_path
        if (self.path / "train").is_dir():
            train_path = self.path / "train"
            if test_path is None and (self.path / "test").is_dir():
                test_path = self.path / "test"
        coding = _coding_of(train_path)
        train, warnings = self._read(train_path, "data.path", coding)
        test, more = self._read(test_path, "data.test_path", coding) if test_path else ([], [])
        y, doubts = self._labels(train + test, coding)
        return Source(
            x=arrays.join_inputs([user.x for user in train + test], self.path),
            y=y,
            client=_clients(train + test),
            is_test=arrays.mark_test(
                [sum(len(u.x) for u in part) for part in (train, test) if part]
            ),
            vocabulary=None if coding is None else coding.vocabulary,
            warnings=warnings + more + doubts,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        coding = _coding_of(path)
        users, warnings = self._read(path, "FILE", coding)
        x = arrays.join_inputs([user.x for user in users], path)
        try:
            y = self._labels(users, coding)[0]
        except InputError:  # the labels may be absent, or placeholders
            y = np.full(len(x), np.nan)
        return Source(x=x, y=y, client=_clients(users), warnings=warnings)

    def _read(
        self, path: Path, key: str, coding: tokens.Coding | None
    ) -> tuple[list[User], list[str]]:
        if coding is not None and self.shape is not None:
            raise InputError(f"{path} holds text, which data.shape doesn't apply to. Drop it.")
        files, warnings = find_files(path, key, [".json"])
        users = [user for file in files for user in _users(file, self.shape, coding)]
        if not users:
            raise InputError(f"{path} has no rows. Check {key}.")
        if coding is tokens.CHARACTERS:
            warnings += tokens.other_characters([user.x for user in users], path)
        return users, warnings

    def _labels(
        self, users: list[User], coding: tokens.Coding | None
    ) -> tuple[np.ndarray | pd.Categorical, list[str]]:
        for user in users:
            if not isinstance(user.y, list):
                raise InputError(f'{user.place} has no list "y". Give a label for each row.')
        may_be_next = coding is tokens.CHARACTERS and self.task != "regression"
        if may_be_next and all(map(_has_characters, users)):
            # As they are written, since other labels lose their padding, and a space would go.
            return pd.Categorical([label for user in users for label in user.y]), []
        y = arrays.join_inputs([_targets(user) for user in users], f"{self.path}, y")
        return arrays.as_labels(y, self.task, self.path)


def _has_characters(user: User) -> bool:
    are_single = all(isinstance(label, str) and len(label) == 1 for label in user.y)
    return are_single and len(user.y) == len(user.x)


def _targets(user: User) -> np.ndarray:
    shapes = [_label_shape(label) for label in user.y]
    for row, shape in enumerate(shapes):
        if shape is None or shape != shapes[0]:
            raise InputError(
                f"{arrays.rows_of(user.place)(row)}: the label is {json.dumps(user.y[row])[:40]}. "
                "Make it one number or text, or give every row a list of as many numbers, "
                f"padded with {NO_LABEL}."
            )
    return arrays.targets(np.array(user.y), len(user.x), f"{user.place}, y")


def _label_shape(label: object) -> tuple[int, ...] | None:
    if not isinstance(label, list):
        return () if isinstance(label, int | float | str) else None
    try:
        values = np.array(label)
    except ValueError:
        return None
    return values.shape if values.dtype.kind in "fiub" else None


def _coding_of(path: Path) -> tokens.Coding | None:
    """By the first row alone, as parsing a whole file is slow."""
    try:
        for file in find_files(path, "data.path", [".json"])[0]:
            if found := FIRST_ROW.search(text := read_text(file)):
                return tokens.coding_for(json.JSONDecoder().raw_decode(text, found.end())[0])
    except ValueError:  # reading the rows will say what is wrong
        pass
    return None


def _clients(users: list[User]) -> pd.Categorical:
    return repeat_ids([user.name for user in users], [len(user.x) for user in users])


def _parse(file: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{file} has the key {repeated!r} twice in one object. Remove one.")
        return entries

    try:
        return json.loads(read_text(file), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg}). Correct it, or export the file again."
        ) from None


def _users(file: Path, shape: list[int] | None, coding: tokens.Coding | None) -> Iterator[User]:
    content = _parse(file)
    if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
        raise InputError(f'{file} has no object "user_data", so it is not LEAF. Check the path.')
    data = {tidy(name): entry for name, entry in content["user_data"].items()}
    names = content.get("users", list(content["user_data"]))
    if len(data) < len(content["user_data"]):
        raise InputError(f"{file} has users whose names differ only in padding. Rename one.")
    if not isinstance(names, list) or sorted(map(spell, names)) != sorted(data):
        raise InputError(f'{file}: "users" and "user_data" name different users. Make them agree.')
    counts = content.get("num_samples")
    for index, name in enumerate(names):
        place, entry = f"{file}, user {name}", data[spell(name)]
        rows = entry.get("x") if isinstance(entry, dict) else None
        if not isinstance(rows, list) or not spell(name):
            raise InputError(f'{place}: every user needs a name and a list "x". Add it.')
        if isinstance(counts, list) and str(len(rows)) not in map(spell, counts[index : index + 1]):
            raise InputError(
                f'{place} has {len(rows):,} rows, which is not what "num_samples" says. '
                "Export the file again."
            )
        if rows and coding is not None:
            yield User(spell(name), place, coding.encode(rows, place), entry.get("y"))
        elif rows:
            x = arrays.as_inputs(_numbers(rows, place), place, shape)
            yield User(spell(name), place, x, entry.get("y"))


def _numbers(rows: list[Any], place: str) -> np.ndarray:
    parsed: list[np.ndarray] = []
    for index, row in enumerate(rows):
        try:
            with np.errstate(over="ignore"):
                parsed.append(np.array(row, dtype=np.float32))
        except (ValueError, TypeError, OverflowError):
            break
        if parsed[index].shape != parsed[0].shape:
            break
    else:
        return np.stack(parsed)
    raise InputError(
        f"{arrays.rows_of(place)(index)}: x must be numbers, as many as in the other rows. "
        "Correct the row. Text is read only in the forms of Shakespeare and Sent140."
    )
