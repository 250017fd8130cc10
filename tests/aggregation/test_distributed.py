"""Distributed trust: each site adds its share of the noise."""

import numpy as np
import pytest
from scipy import linalg

import fedsim
from fedsim.aggregation.private import Noise, Private
from fedsim.audit.attack import audit
from fedsim.engine.experiment import resume
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.settings import UPDATE
from fedsim.protocol.channel import LocalGrid
from fedsim.runtimes.local import LocalRuntime
from tests.aggregation.test_statistics import ALL, OWN, SIGMA, Moments, own_method  # noqa: F401
from tests.support.helpers import assert_same_bits, scale_noise
from tests.support.rounds import crashed

SMALL = "data=mixture data.clients=12 rounds=8 evaluate_every=0 privacy.trust=distributed"
SIGMA_AT_1 = 3.730632  # of the Gaussian mechanism at ε = 1 and δ = 1e-5 (Balle and Wang 2018)


@pytest.fixture
def added(monkeypatch):
    """By round: what the strategy was given, less the sites' clipped sums; and each site's part."""
    totals, parts, clean = [], [], []
    seal, release = Noise.seal, Private._release

    def sealed(stage, request, reply, cohort):
        sent = seal(stage, request, reply, cohort)
        if request.phase == "train":
            clean.append(reply.sums.get(UPDATE, 0))
            parts.append(sent[UPDATE] - clean[-1])
        return sent

    def released(private, reply):
        reply = release(private, reply)
        if UPDATE in reply.sums:  # and not the final scores
            totals.append(reply[UPDATE] - sum(clean))
            clean.clear()
        return reply

    monkeypatch.setattr(Noise, "seal", sealed)
    monkeypatch.setattr(Private, "_release", released)
    return totals, parts


def whitened(noise, bands, period, clip):
    """Undoes BISR and its calibration, with dense matrices. The right noise becomes white."""
    rounds = len(noise)
    inverse_root = linalg.inv(linalg.sqrtm(np.tril(np.ones((rounds, rounds))))).real
    strategy = linalg.inv(np.triu(inverse_root, 1 - bands))
    sensitivity = np.linalg.norm(strategy[:, ::period].sum(axis=1))
    return strategy @ np.array(noise) / (clip * sensitivity * SIGMA_AT_1)


def assert_white(z, variance):
    error = 4 / np.sqrt(z.size)
    assert np.mean(z**2) == pytest.approx(variance, rel=np.sqrt(2) * error)
    assert abs(np.mean(z[1:] * z[:-1])) < error * variance


@pytest.mark.slow
@pytest.mark.parametrize(("bands", "colluders"), [(1, 1), (4, 2)])
def test_the_hospitals_noise_matches_the_formula(run, real_data, added, bands, colluders):
    result = run(
        f"experiment=distributed_heart data.path={real_data}/heart_disease/heart_disease.csv",
        "privacy=gaussian" if bands == 1 else f"privacy=bisr privacy.bands={bands}",
        f"privacy.trust=distributed privacy.colluders={colluders} runtime.nodes=4 rounds=100",
        "participation=cyclic participation.per_round=65 strategy.clip=0.5 strategy.lr=0.01",
        "privacy.scale_share=0 privacy.score_share=0",  # the formula is for the whole budget
    )
    totals, parts = added
    assert (result.summary["privacy"]["sites"], result.summary["privacy"]["separation"]) == (4, 10)
    honest = np.reshape(parts, (100, 4, -1))[:, colluders:].sum(axis=1)
    for noise, variance in ((totals, 4 / (4 - colluders)), (honest, 1)):
        assert_white(whitened(noise, bands, 10, 0.5), variance)


@pytest.mark.parametrize(("nodes", "sites"), [(1, 12), (4, 4)])
def test_a_site_adds_its_share_when_none_of_its_clients_takes_part(run, added, nodes, sites):
    result = run(
        SMALL,
        f"privacy=bisr privacy.bands=3 privacy.noise_source=entropy runtime.nodes={nodes}",
        "privacy.epsilon=1 privacy.colluders=2 participation.per_round=2 data.dimensions=400",
        "strategy=clip_sgd strategy.clip=0.5 privacy.score_share=0",
    )
    totals, parts = added
    assert len(parts) == 8 * nodes
    assert_white(whitened(totals, 3, 6, 0.5), sites / (sites - 2))
    words = result.summary["privacy"]["guarantee"]
    assert f"each {'client' if nodes == 1 else 'node'} is a site" in words
    assert "up to 2 of the other sites" in words


@pytest.mark.parametrize("words", ["strategy=clients", "strategy=rows runtime.nodes=4"])
def test_the_noise_on_a_statistic(run, words):
    result = run(OWN, words, "privacy=gaussian privacy.trust=distributed strategy.width=5000", ALL)
    mean = np.array(result.summary["result"]["mean"])[1:]
    assert mean.std() == pytest.approx(2 * SIGMA / 0.25**0.5 * (4 / 3) ** 0.5, rel=0.04)


@pytest.mark.parametrize("nodes", [1, 4])
def test_a_statistic_needs_a_unit_at_every_site(run, monkeypatch, nodes):
    def ask_some(strategy):
        strategy.federation.ask(fedsim.Request("level"), np.arange(3))

    monkeypatch.setattr(Moments, "initial_state", ask_some)
    with pytest.raises(fedsim.RunError, match="A site has no unit in 'level'"):
        run(
            OWN,
            f"strategy=clients privacy=gaussian privacy.trust=distributed runtime.nodes={nodes}",
        )


def test_a_sum_that_lacks_a_share_is_not_used(run, monkeypatch, added):
    deliver = LocalGrid.deliver

    def lose_one(grid, messages):
        return deliver(grid, messages)[messages[0].content["config"]["server-round"] == 3 :]

    monkeypatch.setattr(LocalGrid, "deliver", lose_one)
    with pytest.raises(fedsim.RunError, match="the noise of 3 sites, and not of all 4"):
        run(SMALL, "privacy=gaussian runtime.nodes=4")
    assert len(added[0]) == 2


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (f"{SMALL} runtime.nodes=2", "needs 3 sites or more, and this run has 2"),
        (f"{SMALL} privacy.colluders=11", "needs 13 sites or more, and this run has 12"),
        (f"{SMALL} privacy.colluders=-1", "privacy.colluders"),
        (f"{SMALL} participation.dropout=0.1", "participation.dropout=0"),
        ("privacy.trust=local privacy.colluders=2", "has no effect with privacy.trust=local"),
        (
            OWN.replace("=all", "=cyclic participation.per_round=2")
            + " strategy=clients privacy.trust=distributed",
            "Use participation=all",
        ),
    ],
)
def test_refusals(run, words, fix):
    with pytest.raises(fedsim.InputError, match=fix):
        run("privacy=gaussian", words)


def test_a_cluster_needs_masks(run, monkeypatch):
    monkeypatch.setattr(LocalRuntime, "deployed", True)
    with pytest.raises(fedsim.InputError, match=r"Add runtime\.secure=true"):
        run(SMALL, "privacy=gaussian runtime.nodes=3")


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "amplification"), [("fedavg", "none"), ("dp_sgd", "poisson")])
def test_only_rows_are_amplified(run, strategy, amplification):
    words = f"strategy={strategy} privacy=gaussian participation=poisson participation.per_round=4"
    assert run(SMALL, words).summary["privacy"]["amplification"] == amplification


@pytest.mark.slow
@pytest.mark.parametrize("words", ["runtime.nodes=1", "runtime.nodes=4 strategy=dp_sgd"])
def test_it_resumes(run, tmp_path, monkeypatch, words):
    words = f"{SMALL} {words} privacy=bsr privacy.bands=3 participation.per_round=2"
    folder = crashed(tmp_path / "crashed", words, monkeypatch, saved_after=4)
    resume(folder)
    assert_same_bits(folder, run(words).folder)


@pytest.mark.slow
def test_a_resume_gets_the_shares_that_were_released(tmp_path, monkeypatch, added):
    words = f"{SMALL} privacy=bisr privacy.noise_source=entropy participation.per_round=2"
    folder = crashed(tmp_path / "crashed", f"{words} runtime.nodes=4", monkeypatch, saved_after=4)
    scale_noise(monkeypatch, 0)
    resume(folder)
    np.testing.assert_array_equal(added[0][4:7], added[0][7:10])


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["privacy=bisr", "strategy=dp_sgd privacy=gaussian", "strategy=rows participation=all"]
)
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, words):
    words = [*words.split(), "privacy.trust=distributed", "rounds=3"]
    assert audit(words, trials=600).passed
    build = Mechanism.__init__

    def quieter(mechanism, *arguments):
        build(mechanism, *arguments)
        mechanism._scale /= 4

    monkeypatch.setattr(Mechanism, "__init__", quieter)
    assert not audit(words, trials=600).passed
