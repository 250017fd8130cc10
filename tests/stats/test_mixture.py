import numpy as np
import pytest
from fedsim.clients.em.fedem import Design

from fedsim.data import threads
from fedsim.data.rows import Rows
from fedsim.stats import moments
from fedsim.stats.families import FAMILIES
from fedsim.stats.mixture import GaussianClients


def clients_of(x, y):
    rows = Rows(x, y, np.array([0, 1, 8, 10, 30, 33, 60]))
    design = Design(FAMILIES["gaussian"], rows, np.column_stack([x, np.ones(len(x))]), 0.0)
    return GaussianClients(rows.sizes, moments.client_moments(rows), None), design


@pytest.mark.parametrize("columns", [1, 4, 40])
def test_moments_give_what_the_rows_do(monkeypatch, columns):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(threads, "MANY_ROWS", 1)
    monkeypatch.setattr(moments, "CLIENTS_AT_ONCE", 4)
    rng = np.random.default_rng(0)
    clients, design = clients_of(rng.normal(size=(60, columns)), rng.normal(size=60))
    theta, basis = rng.normal(size=(2, columns + 1)), rng.normal(size=(2, *[columns + 1] * 2))
    basis[1, :, -1] = 0  # as for a collinear direction
    fit = theta, np.array([0.5, 3.0]), rng.dirichlet([1, 1], 6).T, basis

    found, expected = clients.information(*fit), design.information(*fit)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-12 * np.abs(values).max())
    np.testing.assert_allclose(clients.gradients(theta[0]).T, design.spread(theta[0])[0])


@pytest.mark.parametrize(("noise", "gap"), [(1e-4, 1), (1, 1e-4)])
def test_moments_give_no_information_where_their_digits_cancel(noise, gap):
    first, second, error = np.random.default_rng(0).normal(size=(3, 60))
    x = np.column_stack([first, first + gap * second])
    clients, design = clients_of(x, first + noise * error)
    basis = np.linalg.inv(np.linalg.qr(design.z).R)[None]
    fit = np.array([[1.0, 0, 0]]), np.array([noise**2]), np.ones((1, 6)), basis
    assert clients.information(*fit) is None
