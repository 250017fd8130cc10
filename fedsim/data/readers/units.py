"""Noticing numbers that are dressed as words. As categories they would lose their size."""

import re
from collections import Counter

# Such as 12%, $1,200, (15) or 3.5 kg.
DRESSED_NUMBER = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*[%$€£¥)-]?"
    r"|'-?[\d.,]+|=\"[\d.,-]+\"|-?\d+[.,]\d+ ?[a-zµ°/]+",
    re.I,
)
# Such as 51 yrs, 5kg or <5, but neither 1st, 18 to 24 nor 12 Jan 2020.
MEASURE = re.compile(
    r"(?P<bound>[<>≤≥~≈]=? ?)?[-+−]?\d+([.,]\d+)*"
    r"(?P<unit> ?(?!(st|nd|rd|th|to)\b)([^\W\d_]|[°%‰×'\"]|/\D).*(?<!\d\d))?",
    re.I,
)
# Such as 26:30:00 or 120/80.
IN_PARTS = re.compile(r"-?(\d+ days?,? )?\d+(:\d\d){1,2}(\.\d+)?|\d{2,3} ?/ ?\d{2,3}( ?mm ?Hg)?")
FEW_LEVELS = 6  # doses or visits; more numbers than this with one unit are a quantity


def are_quantities(words: list[str], cells: int) -> bool:
    """Whether most of the different `words`, which fill that many `cells`, are numbers."""
    plainly = {word for word in words if DRESSED_NUMBER.fullmatch(word)}
    units = Counter(filter(None, (_unit(word) for word in words if word not in plainly)))
    if sum(len(unit) == 1 for unit in units) > 1:  # such as the stages 2a and 2b
        units = Counter({unit: count for unit, count in units.items() if len(unit) > 1})
    few = FEW_LEVELS if cells >= 2 * len(words) else 2  # categories recur
    measures = units.total() if max(units.values(), default=0) > few else 0
    return len(plainly) + measures > len(words) / 2


def _unit(word: str) -> str | None:
    if IN_PARTS.fullmatch(word):
        return "in parts"
    match = MEASURE.fullmatch(word)
    return match and (re.sub(r"\d+", "0", match["unit"] or "") or (match["bound"] and "bound"))
