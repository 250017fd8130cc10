"""What a site without allow_rows tells of its rows' scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.metrics.ranking import calibration_sums
from fedsim.protocol.messages import from_record
from fedsim.site.rules import coarse_scores, coarsened
from tests.support.sites import Wire, configure, founded


def test_the_auc_histogram_shows_no_row(run, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    cluster = founded(tmp_path / "cluster", "127.0.0.1:8443", ["a", "b"], 9091)
    for site in cluster.sites:
        age = rng.uniform(20, 90, 300)
        ill = rng.random(300) < 1 / (1 + np.exp((55 - age) / 15))
        pd.DataFrame({"age": age, "ill": ill}).to_csv(cluster.bundle(site) / "x.csv", index=False)
        configure(cluster.bundle(site), data={"path": "x.csv"})
    wire, sent = Wire(cluster), []

    def listen(site, content, deliver):
        reply = deliver(content)
        sent.extend(a for n, a in from_record(reply.content["arrays"]).items() if n == "histograms")
        return reply

    wire.tamper = listen
    wire.plug_in(monkeypatch)
    words = f"data=csv data.target=ill strategy=glm runtime=flower runtime.cluster={cluster.folder}"
    words += " data.test_fraction=0.2"
    coarse = run(words).summary
    assert [histogram.sum() for histogram in sent] == [60, 60]
    assert min(histogram[histogram > 0].min() for histogram in sent) >= 5
    assert "test_auc is approximate" in " ".join(coarse["warnings"])

    for site in cluster.sites:
        configure(cluster.bundle(site), allow_rows=True, min_cell=None)
        wire.restart(site)
    fine = run(words).summary
    assert coarse["metrics"]["test_auc"] == pytest.approx(fine["metrics"]["test_auc"], abs=0.02)
    assert "approximate" not in " ".join(fine["warnings"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 999), max_size=60))
def test_no_coarse_bin_holds_under_five_rows(cells):
    counts = coarsened(np.bincount(np.array(cells, int), minlength=1000)[None])[0]
    assert counts.sum() == (len(cells) if len(cells) >= 5 else 0)
    assert np.all(counts[counts > 0] >= 5)
    if counts.any():  # each group is within half a wide bin, and a cell, of its mean
        assert np.average(np.arange(1000), weights=counts) == pytest.approx(np.mean(cells), abs=5)


@pytest.mark.parametrize("rows", [4, 24, 60, 2000])
def test_coarse_calibration_hides_small_cells_and_stays_true(rows):
    rng = np.random.default_rng(rows)
    chance = rng.random(rows)
    y, chances = 1 * (rng.random(rows) < chance), np.column_stack([1 - chance, chance])
    sums = {"calibration": calibration_sums(chances, y), "histograms": np.zeros((1, 2, 256), int)}
    cases, predicted, observed = bins = coarse_scores(sums, 5)["calibration"]
    np.testing.assert_allclose(bins.sum(axis=1), [rows, chance.sum(), y.sum()])
    filled = cases > 0
    assert filled.sum() == 1 or np.minimum(observed, cases - observed)[filled].min() >= 5
    assert (np.abs(observed - predicted) <= 1.5 * np.sqrt(cases)).all()  # three standard errors
    assert rows < 2000 or filled.sum() == 10
