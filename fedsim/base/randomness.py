"""Randomness keyed by (seed, purpose, round, client), so that placement and order don't matter."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

# Gives the generator for a purpose and any whole numbers, as `generator` does for a seed.
Keyed = Callable[..., np.random.Generator]


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng(_digest(seed, purpose, keys, size=16))


def within(keyed: Keyed, client: int) -> Keyed:
    """A client's own generators."""
    return lambda purpose, *keys: keyed(f"{purpose} of client", client, *keys)


def client_keys(seed: int, purpose: str, round_: int, clients: np.ndarray) -> np.ndarray:
    """64 random bits for each client, computed for all of them at once."""
    base = np.array([_digest(seed, purpose, (round_,), size=8)], dtype=np.uint64)
    return derive(base, clients)


def derive(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Output number `counters` of the SplitMix64 stream that starts at `keys`."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    bits = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(keys: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return (keys >> np.uint64(11)) * 2.0**-53


@contextmanager
def global_seed(seed: int, wanted: bool = True) -> Iterator[None]:
    """Others' code draws from Python's and NumPy's global generators, so key them for a while."""
    if not wanted:
        yield
        return
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002


@contextmanager
def all_globals(rng: np.random.Generator) -> Iterator[None]:
    """As `global_seed`, with torch's generators too if it is loaded. Each has its own stream."""
    python, numpy, *others = rng.integers(2**32, size=4).tolist()
    with ExitStack() as stack:
        stack.enter_context(global_seed(python))
        np.random.seed(numpy)  # noqa: NPY002
        if (torch := sys.modules.get("torch")) is not None:
            generators = [torch.default_generator]
            if torch.cuda.is_initialized():
                generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
            for each, seed in zip(generators, others, strict=False):
                stack.callback(each.set_state, each.get_state())
                each.manual_seed(seed)
        yield


def _digest(seed: int, purpose: str, keys: tuple[int, ...], size: int) -> int:
    text = "/".join(map(str, (seed, purpose, *keys)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest())
