"""The global generators, from which a user's own data set may draw."""

import pickle
import random
from contextlib import AbstractContextManager

import numpy as np
import torch

from fedsim.base import randomness


def seeded(seed: int) -> AbstractContextManager[None]:
    """Python's, NumPy's and torch's generators follow the seed for a while, and are put back."""
    return randomness.all_globals(randomness.generator(seed, "data set"))


def state() -> bytes:
    """It changes with every draw."""
    others = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes() + others
