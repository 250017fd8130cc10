"""A module's scores that depend on the size of the batch, as a contrastive loss does."""

import re
from collections.abc import Iterable

from fedsim.base.errors import InputError, listed

SAID = re.compile(r"The module's (\w+) depends on its batch, and is scored on (.+?)\. ")


def warning(name: str, size: int | None) -> str:
    batches = f"batches of {size:,} rows" if size else "all of a client's rows at once"
    return (
        f"The module's {name} depends on its batch, and is scored on {batches}. Compare it only "
        "between runs with the same batch size."
    )


def require_alike(metric: str, warnings: Iterable[str]) -> None:
    """`warnings` are those of runs that are to be ranked. The smallest batches would win."""
    found = filter(None, map(SAID.match, warnings))
    if len(ways := sorted({each[2] for each in found if metric.endswith(f"_{each[1]}")})) > 1:
        raise InputError(
            f"These runs can't be ranked by {metric}, which depends on the batch, as they take it "
            f"on {listed(ways)}. Give them all one strategy.batch_size, or choose another metric=."
        )
