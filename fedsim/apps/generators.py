"""Global random generators for the clients, apart from the server's.

Flower runs the two in different processes. In one, a client that called `random.seed(0)` would
make the server sample the same nodes in every round.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class _Global(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    reseed: Callable[[], object]  # from its own next draw, so that a seeded app repeats


class ClientGenerators:
    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        generators = _globals()
        servers = {name: generator.get() for name, generator in generators.items()}
        for name, generator in generators.items():
            if name in self._states:
                generator.set(self._states[name])
            else:
                generator.reseed()
        try:
            yield
        finally:
            for name, generator in generators.items():
                self._states[name] = generator.get()
                generator.set(servers[name])


def _globals() -> dict[str, _Global]:
    legacy = np.random
    found = {
        "python": _Global(random.getstate, random.setstate, lambda: random.seed(random.random())),
        "numpy": _Global(legacy.get_state, legacy.set_state, lambda: legacy.seed(_words())),
    }
    if torch := sys.modules.get("torch"):  # only an app that uses it pays for its import
        own = torch.default_generator
        found["torch"] = _Global(
            own.get_state, own.set_state, lambda: own.manual_seed(int(torch.randint(2**62, ())))
        )
    return found


def _words() -> np.ndarray:
    return np.random.randint(2**31, size=4)  # noqa: NPY002
