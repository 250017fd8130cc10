"""Clients' state, against a plain array that changes only when a reply is accepted."""

import numpy as np
import pytest

from fedsim.protocol.state import ClientStates, DiskStates


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_only_accepted_changes_count(tmp_path, on_disk, seed):
    rng, initial = np.random.default_rng(seed), {"m": np.ones(2)}
    states = DiskStates(initial, 4, tmp_path) if on_disk else ClientStates(initial, 4)
    expected, accepted = np.ones((4, 2)), -1
    for request in range(40):
        states.begin(request, accepted)
        order = rng.permutation(4) if rng.random() < 0.2 else np.arange(4)
        clients = order[: rng.choice([1, 2, 4, 4, 4])]
        old, new = states.in_and_out(clients)
        new["m"][:] = np.nan  # room for the new state never holds the old one
        np.testing.assert_array_equal(old["m"], expected[clients])
        new["m"][:] = values = rng.random((len(clients), 2))
        states.stage(clients, new)
        np.testing.assert_array_equal(states.read(np.arange(4))["m"], expected)
        if rng.random() < 0.7:
            expected[clients], accepted = values, request
