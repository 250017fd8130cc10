"""The errors that users see, the machine's failures too. Each names the cause and the fix."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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


# -- Failures of the machine, put in words that say how to go on.

# Torch, NumPy and the loader report a lack of memory as errors of other types.
NO_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|array is too big"
    r"|size calculation overflowed|failed to map segment|can't start new thread"
)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explanation(error: BaseException) -> str | None:
    """None for an error that may be a bug, whose traceback is worth seeing."""
    if isinstance(error, InputError | RunError):
        return None
    number = error.errno if isinstance(error, OSError) else None
    may_be_memory = isinstance(error, RuntimeError | ValueError | ImportError)
    says_memory = may_be_memory and NO_MEMORY.search(str(error))
    if isinstance(error, MemoryError) or number == errno.ENOMEM or says_memory:
        return (
            "There is not enough memory. Close other programs, or use a smaller model, fewer "
            "rows or fewer clients a round. A lower runtime.state_mb moves clients' state to disk."
        )
    if not isinstance(error, OSError) or number is None:
        return None
    name = error.filename or "The output"
    if number in NO_ROOM:
        return (
            f"{name} can't be written, as the disk is full or a quota is reached "
            f"({error.strerror}). Free some space, or use a folder on another disk."
        )
    if number == errno.EROFS:
        return f"{name} is on a read-only disk. Work in a copy of the folder on another one."
    if number in (errno.EACCES, errno.EPERM):
        return (
            f"{name}: permission denied. Ask its owner for access (chmod), or work in a copy "
            "of the folder that you may write to."
        )
    if number == errno.ENOENT and not error.filename:
        return "The working folder was moved or deleted. Change to one that exists."
    if error.filename:
        return f"{name}: {error.strerror}. Check that it is still there and can be opened."
    return None


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (message := explanation(error)) is None:
            raise
        raise RunError(message) from error
