"""Noticing a point that may group thousands, where it would pass for a decimal mark."""

import re
from collections.abc import Callable

import numpy as np

from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import is_ambiguous, marks_shown, spell

WHOLE = re.compile(r"[+-]?[1-9][0-9]*")
FIX = (
    "Set data.thousands=point or data.decimal=point; or save the numbers without thousands "
    "separators, or with another number of decimals."
)


def point_doubts(
    sheet: Sheet, name: str, missing: frozenset[str], whole_files: Callable[[], list[str]]
) -> list[str]:
    """Warnings, or an error if the column speaks for thousands and nothing speaks against.

    `whole_files` gives `largest_wholes`: a file with only values below 1,000 shows no separator.
    """
    written = sheet.unsettled_text(name)
    if written is None:
        return []
    codes, values = distinct(written)
    texts = [text if text not in missing else "" for text in map(spell, values)]
    pointed = [text for text in texts if "." in text and is_ambiguous(text)]
    if not pointed or marks_shown(texts):
        return []
    wholes = list(filter(WHOLE.fullmatch, texts))
    elsewhere = whole_files()
    if _are_far_larger(elsewhere, pointed):
        wholes += elsewhere
    if not _look_grouped(pointed, wholes):
        if sheet.decimal or not sheet.may_group:
            return []
        doubt = f"{pointed[0]} could have a thousands separator"
    else:
        whole = max(wholes, key=lambda text: abs(float(text)))
        doubt = f"{pointed[0]} beside {whole} looks as if it has a thousands separator"
        if sheet.decimal is None:
            row = int(np.argmax(codes == texts.index(pointed[0])))
            raise sheet.error(row, name, f"{doubt}. {FIX}")
    return [f"{sheet.file}, column {name}: {doubt}, but is read with a decimal point. {FIX}"]


def largest_wholes(sheets: list[Sheet], name: str, missing: frozenset[str]) -> list[str]:
    """One for each file whose column holds only whole numbers."""
    largest = []
    for sheet in sheets:
        texts = {spell(value) for value in distinct(sheet.column(name))[1]} - missing - {"", "0"}
        if texts and all(map(WHOLE.fullmatch, texts)):
            largest.append(max(texts, key=lambda text: abs(float(text))))
    return largest


def _look_grouped(pointed: list[str], wholes: list[str]) -> bool:
    # A program that writes 850 for 850.000 would also write 1.5 for 1.500.
    return bool(wholes) and (
        any(t.endswith("0") for t in pointed) or _are_far_larger(wholes, pointed)
    )


def _are_far_larger(wholes: list[str], pointed: list[str]) -> bool:
    smallest = min(float(text.lstrip("+-−")) for text in pointed)
    return any(abs(float(text)) > 10 * smallest for text in wholes)
