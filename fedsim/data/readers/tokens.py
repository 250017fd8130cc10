"""LEAF's texts as token ids. The vocabularies are fixed, so they tell nothing of any row."""

import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data.readers.arrays import rows_of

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
