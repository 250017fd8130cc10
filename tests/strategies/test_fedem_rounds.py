"""What EM's search costs in rounds and bytes, and the search from moments that are sent once."""

import numpy as np
import pandas as pd
import pytest
from fedsim.clients.em.fedem import FedEmClient

import fedsim
from fedsim.protocol.messages import Request
from fedsim.stats.moments import unpack
from fedsim.stats.roots import symmetric_roots
from tests.strategies.test_fedem import assert_fits_known_groups, lines
from tests.support.helpers import coefficients, save, unequal_table

EXAM = "exam", "data.client=school data.target=normexam"
GAPMINDER = "gapminder", "data.client=country data.target=lifeExp"


def real(folder, table):
    name, columns = table
    return f"data=csv data.path={folder / name / name}.csv {columns} data.test_fraction=0"


# The likelihoods are flexmix's, and the bytes those of release 1e875ac.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "feature", "size", "level", "released"),
    [(EXAM, "standLRT", 3, -4676.251, 16.4e6), (GAPMINDER, "year", 4, -4815.568, 56.3e6)],
)
def test_a_given_size_takes_few_rounds(run, real_data, table, feature, size, level, released):
    for seed in range(3):
        words = f"data.features=[{feature}] strategy.components={size} seed={seed}"
        summary = run(real(real_data, table), words, "evaluate_every=0").summary
        assert summary["result"]["log_likelihood"] > level - 0.01
        assert summary["rounds"] <= 40
        assert summary["bytes_sent"] <= released / 5


@pytest.mark.slow
def test_choosing_the_size_with_all_of_exams_columns(run, real_data):
    summary = run(real(real_data, EXAM), "evaluate_every=0").summary
    assert summary["result"]["bic"] <= 9300.24  # the release's, with this seed
    assert summary["rounds"] <= 100
    assert summary["bytes_sent"] <= 0.5e9


def test_moments_sent_once_give_the_fit_of_the_rounds(run, tmp_path, monkeypatch):
    table = unequal_table().assign(twice=lambda t: 2 * t["b"])
    words = save(table, tmp_path), "strategy.max_components=2 strategy.starts=4 evaluate_every=0"
    expected = run(*words)
    monkeypatch.setattr("fedsim.strategies.em.regressions.COHORT_NUMBERS", 1000)  # several chunks
    once = run(*words, "strategy.exchange=once runtime.nodes=2")
    assert once.summary["rounds"] == 1
    assert once.summary["warnings"] == expected.summary["warnings"]
    tried = (pd.DataFrame(each.summary["result"]["candidates"]) for each in (once, expected))
    pd.testing.assert_frame_equal(*tried, rtol=1e-9)
    pd.testing.assert_frame_equal(coefficients(once), coefficients(expected), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["far group", "huge client"])
def test_moments_sent_once_keep_their_digits(run, tmp_path, trouble):
    table, group = lines([1, 3])
    odd = table["site"] == 0
    if trouble == "far group":
        table.loc[odd, "y"] += 1e11
    else:
        table.loc[odd, "x"] *= 1e10
    summary = run(save(table, tmp_path), "strategy.components=3 strategy.exchange=once").summary
    assert_fits_known_groups(summary["result"], table, np.where(odd, 2, group))


def test_what_is_sent_once_follows_from_the_moments_alone():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(6, 4)) * [0, 1, 1e6, 1e-6]
    other = np.linalg.qr(rng.normal(size=(6, 6))).Q @ z  # other rows with the same moments
    packed, norms = symmetric_roots(np.linalg.qr(np.stack([z, other]), mode="r"))
    np.testing.assert_allclose(packed[0], packed[1], atol=1e-12)
    root = unpack(packed[0]) * norms[0]
    np.testing.assert_allclose(root.T @ root, z.T @ z, rtol=1e-10)


def test_a_run_in_rounds_gets_no_clients_moments():
    assert not FedEmClient().sends_rows
    with pytest.raises(fedsim.InputError, match="exchange=once"):
        FedEmClient().own_moments(Request("own_moments"), None)


@pytest.mark.parametrize(
    ("words", "message"),
    [("strategy.family=poisson", "for gaussian mixtures"), ("privacy=gaussian", "not private")],
)
def test_refusals_of_one_exchange(run, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(
            "strategy=fedem data=mixture strategy.components=2 strategy.exchange=once",
            words,
        )
