"""Failures of the machine, put in words that say how to go on."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fedsim.base.errors import InputError, RunError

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
    if (
        isinstance(error, MemoryError)
        or number == errno.ENOMEM
        or (
            isinstance(error, RuntimeError | ValueError | ImportError)
            and NO_MEMORY.search(str(error))
        )
    ):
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
