"""The mathematics of privacy, against published values and independent computations."""

import itertools
import json

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

from fedsim.cli import main
from fedsim.privacy import calibration
from fedsim.privacy.accounting import (
    Bins,
    gaussian_epsilon,
    gaussian_sigma,
    highest_passing_mean,
    poisson_multiplier,
)
from fedsim.privacy.factorisations import (
    MECHANISMS,
    Factorisation,
    Workload,
    factorise,
    lowest_error,
)

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def lower_toeplitz(column):
    return np.tril(linalg.toeplitz(column))


def planned(capsys, n, k, b, p, decay, momentum):
    words = f"privacy --rounds {n} --participations {k} --min-separation {b} --bands {p}"
    words += f" --decay {decay} --momentum {momentum} --epsilon 9 --delta 1e-5 --json"
    assert main(words.split()) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("epsilon", "delta", "sigma"),
    [
        (1, 1e-5, 3.730632),
        (4, 1e-5, 1.081162),
        (9, 1e-5, 0.544746),
        (3, 1e-3, 1.037252),
        (27, 1e-3, 0.200879),
    ],
)
def test_the_gaussian_curve(epsilon, delta, sigma):
    assert gaussian_sigma(epsilon, delta) == pytest.approx(sigma, abs=1e-6)
    assert gaussian_epsilon(sigma, delta) == pytest.approx(epsilon, rel=1e-5)


def test_the_sensitivities_of_the_bisr_authors(capsys):
    table = planned(capsys, 781, 11, 78, 4, 0.9999, 0.9)
    for name, sensitivity in {"gaussian": 3.316625, "bsr": 5.966541, "bisr": 10.614968}.items():
        assert table[name]["sensitivity"] == pytest.approx(sensitivity, abs=1e-6)
        assert table[name]["noise_multiplier"] == pytest.approx(sensitivity * 0.544746, rel=1e-5)


@pytest.mark.parametrize(
    ("n", "k", "decay", "momentum", "p", "errors", "optimised"),
    [
        (1024, 4, 1, 0, 4, (45.2769, 25.3392, 18.2186), 8.19),
        (1024, 16, 1, 0, 16, (90.5539, 28.8736, 20.7225), 17.21),
        (1024, 16, 1, 0, 64, (90.5539, 17.5060, 17.7287), 17.7287),
        (1024, 8, 1, 0.9, 16, (631.7617, 162.5525, 90.3468), 77.83),
        (1024, 8, 0.999, 0.9, 64, (472.7324, 71.0842, 63.0495), 63.0495),
        (200, 200, 1, 0, 4, (141.7745, 143.7218, 147.6686), 141.7745),
    ],
)
def test_reference_errors(capsys, n, k, decay, momentum, p, errors, optimised):
    table = planned(capsys, n, k, n // k, p, decay, momentum)
    assert [table[name]["rmse"] for name in ("gaussian", "bsr", "bisr")] == pytest.approx(
        errors, abs=1e-4
    )
    assert table["band_inv_mf"]["rmse"] <= 1.01 * optimised


@pytest.mark.parametrize(
    "flag", ["--epsilon nan", "--epsilon 0", "--delta 1", "--participations 99", "--bands 0"]
)
def test_bad_planning_input_is_refused(capsys, flag):
    words = "privacy --rounds 10 --participations 2 --min-separation 5 --epsilon 1 --delta 1e-5"
    assert main([*words.split(), *flag.split()]) == 2
    assert flag.split()[0].lstrip("-") in capsys.readouterr().err


@st.composite
def workloads(draw):
    steps = draw(st.integers(1, 10))
    counts = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    return Workload(steps, *counts, draw(st.floats(0.5, 1)), draw(st.floats(0, 0.95)))


def brute_force_sensitivity(matrix, workload):
    """Over every allowed pattern, with every choice of signs."""
    return max(
        np.linalg.norm(matrix[:, list(turns)] @ signs)
        for count in range(1, workload.participations + 1)
        for turns in itertools.combinations(range(workload.steps), count)
        if np.all(np.diff(turns) >= workload.separation)
        for signs in itertools.product([1, -1], repeat=count)
    )


@QUICK
@given(workloads(), st.sampled_from(MECHANISMS), st.integers(1, 10))
def test_factorisations_against_dense_matrices(workload, mechanism, bands):
    factors, n = factorise(mechanism, workload, bands), workload.steps
    shift = np.eye(n, k=-1)
    dense = np.linalg.inv(
        (np.eye(n) - workload.decay * shift) @ (np.eye(n) - workload.momentum * shift)
    )
    strategy = lower_toeplitz(factors.strategy)
    if mechanism in ("bsr", "bisr"):
        root = linalg.sqrtm(dense if mechanism == "bsr" else np.linalg.inv(dense)).real
        banded = root - np.tril(root, -bands)
        np.testing.assert_allclose(
            strategy, banded if mechanism == "bsr" else np.linalg.inv(banded), atol=1e-9
        )

    most = brute_force_sensitivity(strategy, workload)
    assert factors.sensitivity >= most * (1 - 1e-12)
    falling = np.all(np.diff(np.r_[factors.strategy, 0]) <= 1e-12)
    assert not falling or factors.sensitivity == pytest.approx(most)
    error = np.linalg.norm(dense @ np.linalg.inv(strategy)) / np.sqrt(n)
    assert factors.rmse == pytest.approx(factors.sensitivity * error)


@QUICK
@given(workloads(), st.lists(st.floats(-1.5, 1.5), max_size=4), st.booleans())
def test_the_sensitivity_bounds_any_band(workload, band, recursive):
    factors = Factorisation(workload, np.array([1, *band])[: workload.steps], recursive)
    most = brute_force_sensitivity(lower_toeplitz(factors.strategy), workload)
    assert factors.sensitivity >= most * (1 - 1e-12)


@pytest.mark.parametrize("mechanism", ["bsr", "bisr"])
@pytest.mark.parametrize("most", [7, 200])
def test_auto_bands_find_the_lowest_error(mechanism, most):
    workload = Workload(200, 10, 20, momentum=0.5)
    every = [factorise(mechanism, workload, bands).rmse for bands in range(1, most + 1)]
    assert lowest_error(mechanism, workload, most).rmse == pytest.approx(min(every), rel=1e-3)


def oracle_epsilons(noise, delta, rate=1.0, steps=1, near=1.0):
    """dp-accounting's optimistic and pessimistic estimates."""
    return [
        pld.from_gaussian_mechanism(
            noise,
            sampling_prob=rate,
            pessimistic_estimate=pessimistic,
            use_connect_dots=pessimistic,
            value_discretization_interval=min(1e-2, near * 2e-3 / steps**0.5),
        )
        .self_compose(steps)
        .get_epsilon_for_delta(delta)
        for pessimistic in (False, True)
    ]


def assert_true_and_tight(claimed, optimistic, pessimistic):
    assert claimed >= optimistic
    assert abs(claimed - pessimistic) <= max(0.01 * pessimistic, 0.02)


@settings(QUICK, max_examples=20)
@given(st.floats(np.log(0.01), np.log(500)), st.sampled_from([1e-3, 1e-5, 1e-8]))
def test_gaussian_epsilon_against_dp_accounting(log_epsilon, delta):
    epsilon = np.exp(log_epsilon)
    assert_true_and_tight(
        epsilon, *oracle_epsilons(gaussian_sigma(epsilon, delta), delta, near=epsilon)
    )


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.01, 0.1, 1, 9, 60, 500])
@pytest.mark.parametrize(("rate", "steps", "delta"), [(0.05, 400, 1e-5), (0.3, 12, 1e-3)])
def test_poisson_epsilon_against_dp_accounting(epsilon, rate, steps, delta):
    noise = poisson_multiplier(epsilon, delta, rate, steps, lambda share: None)
    assert_true_and_tight(epsilon, *oracle_epsilons(noise, delta, rate, steps, epsilon))


@pytest.mark.slow
def test_certified_balls_in_bins_noise_is_enough_and_not_wasteful():
    workload, epsilon, delta = Workload(12, 3, 4), 1.0, 1e-3
    factors = factorise("bisr", workload, 3)
    noise = Bins(factors, epsilon, delta).certified(lambda share: None)

    # In all 12 dimensions, from the densities themselves.
    strategy, rng = lower_toeplitz(factors.strategy), np.random.default_rng(1)
    means = np.array([strategy[:, i::4].sum(axis=1) for i in range(4)])
    z = noise * rng.standard_normal((400_000, 12))

    def ratio(y):
        mixture = np.mean([stats.multivariate_normal(m, noise**2).pdf(y) for m in means], axis=0)
        return mixture / stats.multivariate_normal(np.zeros(12), noise**2).pdf(y)

    forward = np.maximum(1 - np.exp(epsilon) / ratio(z + means[rng.integers(4, size=len(z))]), 0)
    backward = np.maximum(1 - np.exp(epsilon) * ratio(z), 0)
    assert delta / 5 < max(forward.mean(), backward.mean()) < delta
    assert noise < factors.sensitivity * gaussian_sigma(epsilon, delta)


def test_the_pass_mark_is_rarely_met_by_a_bad_mechanism():
    delta, draws = 1e-3, 150_000
    passing = int(highest_passing_mean(delta, draws) * draws)
    assert stats.binom.cdf(passing, draws, 0.98 * delta) <= 0.01 * delta


def question(**changes):
    fields = {"mechanism": "bisr", "workload": Workload(12, 3, 4), "bands": 3, "most_bands": 9}
    fields |= {"epsilon": 1.0, "delta": 1e-3, "amplification": "balls_in_bins", "rate": 0.25}
    return calibration.Question(**fields | changes)


def test_no_amplification_without_a_certificate(monkeypatch):
    too_small = calibration.calibrate(question(delta=1e-12))
    monkeypatch.setattr(Bins, "_search", lambda self, *_, **__: self.unamplified / 3)
    too_bold = calibration.calibrate(question(delta=2e-3))
    for answer, delta, reason in ((too_small, 1e-12, "too many draws"), (too_bold, 2e-3, "failed")):
        assert answer.amplification == "none"
        assert reason in answer.obstacle
        assert answer.noise_multiplier == answer.sensitivity * gaussian_sigma(1, delta)


@pytest.mark.slow
def test_calibrations_are_cached_and_a_changed_entry_is_not_believed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "user_cache_path", lambda name: tmp_path)
    first = calibration.calibrate(question())
    assert "Calibrating" in capsys.readouterr().err
    assert calibration.calibrate(question()) == first
    assert capsys.readouterr().err == ""
    (entry,) = tmp_path.rglob("*.json")
    entry.write_text(entry.read_text().replace(repr(first.noise_multiplier), "0.001"))
    assert calibration.calibrate(question()) == first
