"""A site's state on its disk."""

import numpy as np
import pytest

import fedsim
from fedsim.site.lasting import LastingStates
from tests.support.helpers import zero


def test_a_site_checks_the_state_that_counts(tmp_path):
    initial, client = {"m": np.zeros(2)}, np.array([0])
    states = LastingStates(initial, 1, tmp_path)
    for request, accepted in ((1, -1), (2, 1)):
        states.begin(request, accepted)
        states.stage(client, {"m": np.full((1, 2), request / 3)})
        states.save()
    zero(tmp_path / "state_0.bin")
    LastingStates(initial, 1, tmp_path).begin(3, 1)
    with pytest.raises(fedsim.InputError, match="damaged"):
        LastingStates(initial, 1, tmp_path).begin(3, 2)
