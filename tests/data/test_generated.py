import numpy as np
import pytest

from fedsim.base import randomness
from fedsim.config.checking import load_config
from fedsim.data import synthetic, threads


@pytest.mark.parametrize("cores", ["1", "3"])
def test_rows_drawn_in_blocks_are_those_of_one_draw(monkeypatch, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", cores)
    monkeypatch.setattr(threads, "MANY_ROWS", 1)
    monkeypatch.setattr(synthetic, "CHUNK", 200)
    source = load_config(["data=mixture", "data.clients=300", "data.seed=4"]).data.load()

    rng = randomness.generator(4, "mixture")
    rng.standard_normal((3, 5))
    labels, x = rng.integers(3, size=300), rng.standard_normal((300, 5, 5))
    y = np.einsum("crd,cd->cr", x, source.truth["theta"][labels]) + rng.normal(0, 1, (300, 5))
    assert np.array_equal(source.x, x.reshape(-1, 5))
    assert np.array_equal(source.y, y.ravel())
    assert source.client.tolist() == [str(row // 5) for row in range(1500)]
