"""Noticing a point that may group thousands, where it would pass for a decimal mark."""

import re

import numpy as np

from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import is_ambiguous, marks_shown, spell

WHOLE = re.compile(r"[+-]?[1-9][0-9]*")
FIX = (
    "Set data.thousands=point or data.decimal=point; or save the numbers without thousands "
    "separators, or with another number of decimals."
)


def point_doubts(sheet: Sheet, name: str, missing: frozenset[str]) -> list[str]:
    """Warnings, or an error if the column speaks for thousands and nothing speaks against."""
    written = sheet.unsettled_text(name)
    if written is None:
        return []
    codes, values = distinct(written)
    texts = [text if text not in missing else "" for text in map(spell, values)]
    pointed = [text for text in texts if "." in text and is_ambiguous(text)]
    if not pointed or marks_shown(texts):
        return []
    wholes = list(filter(WHOLE.fullmatch, texts))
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


def _look_grouped(pointed: list[str], wholes: list[str]) -> bool:
    if not wholes:
        return False
    # A program that writes 850 for 850.000 would also write 1.5 for 1.500.
    if any(text.endswith("0") for text in pointed):
        return True
    smallest = min(float(text.lstrip("+-−")) for text in pointed)
    return max(abs(float(text)) for text in wholes) > 10 * smallest
