"""Objects that Python hands to a run. A config names them by the two functions here."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fedsim.base.errors import InputError

DATA, MODULE = "fedsim.base.given.data", "fedsim.base.given.module"

_objects: ContextVar[tuple[Any, Any]] = ContextVar("given", default=(None, None))


@contextmanager
def using(data: Any, module: Any) -> Iterator[None]:
    token = _objects.set((data, module))
    try:
        yield
    finally:
        _objects.reset(token)


def present_data() -> Any:
    return _objects.get()[0]


def code_named(target: str) -> Any:
    """The given class or function, if it has that name, which may since have gone to another."""
    found = _objects.get()[1]
    code = found if inspect.isclass(found) or inspect.isfunction(found) else type(found)
    return code if f"{code.__module__}.{code.__qualname__}" == target else None


def data() -> Any:
    if (found := present_data()) is None:
        raise InputError(
            "This run was given its data from Python, and keeps no copy. Write a function that "
            "returns them, and add data.factory=module.function to `fedsim resume`."
        )
    return found


def module() -> Any:
    if (found := _objects.get()[1]) is None:
        raise InputError(
            "This run was given its module from Python, and keeps no code. Open it with "
            "fedsim.load(FOLDER, model=module). To resume it, write a function that returns the "
            "module, and add model._target_=module.function to `fedsim resume`."
        )
    return found
