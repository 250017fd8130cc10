"""Words that stand in for a missing value, where they would pass for a level."""

import re
import string

from fedsim.base.errors import listed

# How SAS and Stata write their missing values.
DOTS = frozenset([".", "._", *(f".{letter}" for letter in string.ascii_letters)])
# These may mean missing, or none.
DOUBTFUL = re.compile(r"[-−–—_.…?/]+|(?i:n/a|n\.a\.?|null)|na|NAN|NaT")
POSITIVE = re.compile(r".*[+±].*|(?i:pos(itive)?)")


def dot_warning(name: str, dots: list[str], cells: int) -> str:
    quoted = ",".join(map(repr, dots))
    return (
        f"In column {name}, {listed(map(repr, dots))} counts as missing, as in SAS and Stata: "
        f'{cells:,} of its cells. "data.na_values.{name}=[{quoted}]" confirms that, and '
        f"data.as_written=[{name}] makes it a level."
    )


def doubtful(words: list[str], levels: int) -> str | None:
    """Beside a plus, a dash is a result. Beside just one other level, it is that one's opposite."""
    has_plus = any(map(POSITIVE.fullmatch, words))
    found = [w for w in words if DOUBTFUL.fullmatch(w) and not (has_plus and w[0] in "-−–")]
    return found[0] if found and levels - len(found) > 1 else None
