"""The global generators, from which a user's own data set may draw."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedsim.base import randomness


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Python's, NumPy's and torch's generators follow the seed for a while, and are put back."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    keys = randomness.generator(seed, "data set").integers(2**32, size=3).tolist()
    with torch.random.fork_rng(devices=[]):
        random.seed(keys[0])
        np.random.seed(keys[1])  # noqa: NPY002
        torch.default_generator.manual_seed(keys[2])
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002


def state() -> bytes:
    """It changes with every draw."""
    others = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes() + others
