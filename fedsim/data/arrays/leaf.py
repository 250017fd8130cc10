"""LEAF's JSON: {"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data.arrays import common
from fedsim.data.arrays.common import rows_of
from fedsim.data.files import find_files, read_text
from fedsim.data.source import NO_LABEL, Source
from fedsim.data.spelling import repeat_ids, spell, tidy
from fedsim.data.tables.target import TaskName

# -- LEAF's texts as token ids. The vocabularies are fixed, so they tell nothing of any row.

PADDING, OTHER = 0, 1
ALPHABET = "\n" + "".join(map(chr, range(32, 127)))  # numbered from 2
WORD_IDS, WORDS_A_ROW = 10_000, 32
WORD = re.compile(r"[\w']+|[^\w\s]")
IMAGE_NAME = re.compile(r"\S+\.(jpe?g|png)", re.I)
TWEET_FIELDS = 5


class Coding(NamedTuple):
    vocabulary: int
    encode: Callable[[list[Any], str], np.ndarray]  # a user's rows, and their place for a message


def coding_for(row: object) -> Coding | None:
    """How to read a set that has this row, or None if it is no text."""
    if isinstance(row, str) and not _is_number(row) and not IMAGE_NAME.fullmatch(row):
        return CHARACTERS
    if isinstance(row, list) and len(row) == TWEET_FIELDS:
        words = [field for field in row if isinstance(field, str) and not _is_number(field)]
        # One word alone is more likely a slip among numbers.
        return WORDS if len(words) > 1 and isinstance(row[-1], str) else None
    return None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _characters(rows: list[Any], place: str) -> np.ndarray:
    for index, row in enumerate(rows):
        if not isinstance(row, str) or not row or len(row) != len(rows[0]):
            raise InputError(
                f"{rows_of(place)(index)}: x must be a text of as many characters as the other "
                "rows have. Cut or pad the texts to one length."
            )
    ids = np.full(256, OTHER, np.int16)
    ids[list(ALPHABET.encode())] = np.arange(len(ALPHABET)) + OTHER + 1
    points = np.frombuffer("".join(rows).encode("utf-32-le", "surrogatepass"), "<u4")
    return ids[np.minimum(points, 255)].reshape(len(rows), -1)


def other_characters(texts: list[np.ndarray], origin: object) -> list[str]:
    """A warning, if any of the encoded characters are outside the alphabet."""
    if not (count := sum(int((ids == OTHER).sum()) for ids in texts)):
        return []
    return [
        f"{origin}: {count:,} of {sum(ids.size for ids in texts):,} characters are not printable "
        "ASCII, and all get the same id. For another alphabet, give ids of your own by data=npz."
    ]


def _words(rows: list[Any], place: str) -> np.ndarray:
    x = np.full((len(rows), WORDS_A_ROW), PADDING, np.int16)
    for index, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != TWEET_FIELDS or not isinstance(row[-1], str):
            raise InputError(
                f"{rows_of(place)(index)}: x must be a list of {TWEET_FIELDS} fields whose last "
                "is the text, as in the other rows. Correct the row."
            )
        words = WORD.findall(row[-1].lower())[:WORDS_A_ROW]
        # Not hash(), which differs from one process to the next.
        hashes = [zlib.crc32(word.encode(errors="replace")) for word in words]
        x[index, : len(words)] = [1 + each % (WORD_IDS - 1) for each in hashes]
    return x


CHARACTERS = Coding(len(ALPHABET) + 2, _characters)
WORDS = Coding(WORD_IDS, _words)


# -- Reading the files.

FIRST_ROW = re.compile(r'"x"\s*:\s*\[\s*(?=[^\]\s])')


class User(NamedTuple):
    name: str
    place: str
    x: np.ndarray
    y: Any


@dataclass(kw_only=True)
class Leaf(common.ArrayReader):
    """The keys are explained in conf/data/leaf.yaml."""

    path: Path
    test_path: Path | None
    shape: common.Shape | None
    task: TaskName

    def load(self) -> Source:
        parts = common.part_folders(self.path)[0] if self.path.is_dir() else []
        train_path, *held_out = parts or [self.path]
        test_path = self.test_path or next(iter(held_out), None)
        coding = _coding_of(train_path)
        train, warnings = self._read(train_path, "data.path", coding)
        test, more = self._read(test_path, "data.test_path", coding) if test_path else ([], [])
        y, doubts = self._labels(train + test, coding)
        sizes = [sum(len(user.x) for user in part) for part in (train, test) if part]
        return Source(
            x=common.join_inputs([user.x for user in train + test], self.path),
            y=y,
            client=_clients(train + test),
            is_test=common.mark_test(sizes),
            vocabulary=None if coding is None else coding.vocabulary,
            warnings=warnings + more + doubts,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        coding = _coding_of(path)
        users, warnings = self._read(path, "FILE", coding)
        x = common.join_inputs([user.x for user in users], path)
        try:
            y = self._labels(users, coding)[0]
        except InputError:  # the labels may be absent, or placeholders
            y = np.full(len(x), np.nan)
        return Source(x=x, y=y, client=_clients(users), warnings=warnings)

    def _read(self, path: Path, key: str, coding: Coding | None) -> tuple[list[User], list[str]]:
        if coding is not None and self.shape is not None:
            raise InputError(f"{path} holds text, which data.shape doesn't apply to. Drop it.")
        files, warnings = find_files(path, key, [".json"])
        users = [user for file in files for user in _users(file, self.shape, coding)]
        if not users:
            raise InputError(f"{path} has no rows. Check {key}.")
        if coding is CHARACTERS:
            warnings += other_characters([user.x for user in users], path)
        return users, warnings

    def _labels(
        self, users: list[User], coding: Coding | None
    ) -> tuple[np.ndarray | pd.Categorical, list[str]]:
        for user in users:
            if not isinstance(user.y, list):
                raise InputError(f'{user.place} has no list "y". Give a label for each row.')
        may_be_next = coding is CHARACTERS and self.task != "regression"
        if may_be_next and all(map(_has_characters, users)):
            # As they are written, since other labels lose their padding, and a space would go.
            return pd.Categorical([label for user in users for label in user.y]), []
        y = common.join_inputs([_targets(user) for user in users], f"{self.path}, y")
        return common.as_labels(y, self.task, self.path)


def _has_characters(user: User) -> bool:
    are_single = all(isinstance(label, str) and len(label) == 1 for label in user.y)
    return are_single and len(user.y) == len(user.x)


def _targets(user: User) -> np.ndarray:
    shapes = [_label_shape(label) for label in user.y]
    for row, shape in enumerate(shapes):
        if shape is None or shape != shapes[0]:
            raise InputError(
                f"{rows_of(user.place)(row)}: the label is {json.dumps(user.y[row])[:40]}. "
                "Make it one number or text, or give every row a list of as many numbers, "
                f"padded with {NO_LABEL}."
            )
    return common.targets(np.array(user.y), len(user.x), f"{user.place}, y")


def _label_shape(label: object) -> tuple[int, ...] | None:
    if not isinstance(label, list):
        return () if isinstance(label, int | float | str) else None
    try:
        values = np.array(label)
    except ValueError:
        return None
    return values.shape if values.dtype.kind in "fiub" else None


def _coding_of(path: Path) -> Coding | None:
    """By the first row alone, as parsing a whole file is slow."""
    try:
        for file in find_files(path, "data.path", [".json"])[0]:
            if found := FIRST_ROW.search(text := read_text(file)):
                return coding_for(json.JSONDecoder().raw_decode(text, found.end())[0])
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


def _users(file: Path, shape: list[int] | None, coding: Coding | None) -> Iterator[User]:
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
            x = common.as_inputs(_numbers(rows, place), place, shape)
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
        f"{rows_of(place)(index)}: x must be numbers, as many as in the other rows. "
        "Correct the row. Text is read only in the forms of Shakespeare and Sent140."
    )
