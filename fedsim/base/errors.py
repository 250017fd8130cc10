"""The errors that users see. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or config, for which the command's exit status is 2.

    Args:
        message: The cause, and the fix.

    Example:
        raise fedsim.InputError("This method needs classes. Set data.task=classification.")
    """


class RunError(RuntimeError):
    """A failure while running, for which the command's exit status is 1.

    Args:
        message: The cause, and the way to go on.

    Example:
        raise fedsim.RunError("The line search failed. Lower strategy.lr.")
    """


class Diverged(RunError):
    """Training blew up. In a comparison that is a result, and no fault."""


class NodeLost(RunError):
    """A node died with its state, so all must go back to the last checkpoint."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else the choices."""
    names = list(dict.fromkeys(valid))
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"The choices are {listed(names, most=20)}." if names else "There are none."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
