"""Keyed randomness."""

import numpy as np

from fedsim.base import randomness


def test_client_keys_follow_splitmix64():
    # The reference generator's first outputs for the seed 1234567.
    stream = randomness.derive(np.array([1234567], np.uint64), np.arange(2))
    assert stream.tolist() == [6457827717110365317, 3203168211198807973]
