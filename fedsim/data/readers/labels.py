"""What a column's codes stand for. Each file has labels of its own."""

from collections.abc import Iterator
from itertools import combinations

from fedsim.data.readers.sheet import Sheet


def with_borrowed(labels: list[dict[str, str]]) -> list[dict[str, str]]:
    """A file with no labels takes those that no two files disagree on."""
    meanings: dict[str, set[str]] = {}
    for own in labels:
        for code, text in own.items():
            meanings.setdefault(code, set()).add(text)
    agreed = {code: min(texts) for code, texts in meanings.items() if len(texts) == 1}
    return [own or agreed for own in labels]


def differences(sheets: list[Sheet], name: str) -> Iterator[tuple[str, set[str], str]]:
    """Each code that two files label differently: the code, its two labels, and a sentence."""
    codebooks = {tuple(sheet.labels(name).items()): sheet for sheet in reversed(sheets)}
    for first, second in combinations(reversed(codebooks.values()), 2):
        for code, text in first.labels(name).items():
            if (other := second.labels(name).get(code, text)) != text:
                said = f"Code {code} of {name} is {text!r} in {first.file}"
                yield code, {text, other}, f"{said}, but {other!r} in {second.file}."
