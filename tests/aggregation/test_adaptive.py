"""Adaptive clipping: the bound on a unit's vector, the noise, and the norm's path."""

import dp_accounting
import numpy as np
import pytest

from fedsim.aggregation.private import Private
from fedsim.audit.attack import audit
from fedsim.base.errors import InputError, RunError
from fedsim.engine.experiment import resume
from fedsim.privacy import adaptive
from fedsim.privacy.factorisations import MECHANISMS
from fedsim.privacy.settings import NORM, UPDATE
from fedsim.site.budget import Budget, Ledger
from tests.support import secure
from tests.support.helpers import assert_same_bits, scale_noise, tensors
from tests.support.rounds import crashed
from tests.support.sites import Wire, configure

SMALL = "data=mixture data.clients=12 rounds=8 evaluate_every=0 strategy.clip=adaptive"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("norm", [adaptive.LEAST, 0.3, 7.0, adaptive.MOST])
def test_no_unit_moves_the_sum_by_more_than_the_plans_clip(dtype, norm):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(11, 150))
    lengths = [0, 1e-30, 0.5, 1 - 1e-7, 1, 1 + 1e-7, 2, 1e20, 1e290, np.inf, np.nan]
    with np.errstate(all="ignore"):
        rows = (rows * (norm * np.array(lengths) / np.linalg.norm(rows, axis=1))[:, None]).astype(
            dtype
        )
    whole = adaptive.bounded_sum(rows, norm, 2.0)
    without = [adaptive.bounded_sum(np.delete(rows, row, 0), norm, 2.0) for row in range(len(rows))]
    assert np.linalg.norm(whole - without, axis=1).max() <= 2.0


def test_the_vector_is_the_rescaled_update_and_the_vote():
    total = adaptive.bounded_sum(np.array([[3.0, 4], [0, 1], [1, 0], [np.nan, 0]]), 2.0, 10.0)
    expected = [0.95**0.5 * (1.2 + 1) / 2, 0.95**0.5 * (1.6 + 1) / 2, 0.05**0.5]
    np.testing.assert_allclose(total, 10 * np.array(expected), rtol=2e-5)


@pytest.mark.parametrize("named", [None, 0.0, -1.0, np.nan, np.inf, 1e-300, [1.0, 1.0], "1", 1j])
def test_a_node_refuses_what_is_no_norm(named):
    with pytest.raises(RunError, match="must name one norm"):
        adaptive.checked_norm(named)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("strategy=fedavg", "this run has none"),
        ("strategy=dp_sgd", "this run has none"),
        ("privacy=gaussian strategy.clip=1 strategy.clip_start=2", "needs strategy.clip=adaptive"),
        ("privacy=gaussian strategy.clip_start=0", "clip_start=0 is not valid"),
        ("privacy=gaussian strategy=clip21_sgd", "clip for themselves"),
        ("privacy=gaussian strategy=clip_sgd", "use strategy=fedavg"),
    ],
)
def test_refusals(run, words, reason):
    with pytest.raises(InputError, match=reason):
        run(SMALL.replace("strategy.clip=adaptive", "") if "clip=1" in words else SMALL, words)


@pytest.mark.slow
@pytest.mark.parametrize("start", [1e-5, 1e4])
def test_the_norm_finds_the_quantile_and_the_model_is_spared(run, monkeypatch, start):
    shares, bounded = [], adaptive.bounded_sum

    def watched(updates, norm, clip):
        shares.append(np.mean(np.linalg.norm(updates, axis=1) <= norm))
        return bounded(updates, norm, clip)

    monkeypatch.setattr(adaptive, "bounded_sum", watched)
    words = "data=mixture data.clients=100 rounds=200 evaluate_every=0 strategy.batch_size=null"
    words += " privacy=gaussian privacy.epsilon=50 participation=all strategy.server_lr=0.1"
    result = run(words, f"strategy.clip=adaptive strategy.clip_start={start:f}")
    assert result.history["clip"][0] == start
    assert np.mean(shares[-100:]) == pytest.approx(0.1, abs=0.03)
    assert np.linalg.norm(np.hstack([*map(np.ravel, tensors(result).values())])) < 3


@pytest.mark.slow
def test_the_noise_follows_the_norm(run, monkeypatch):
    replies, release = [], Private._release
    monkeypatch.setattr(Private, "_release", lambda *a: replies.append(release(*a)) or replies[-1])
    monkeypatch.setattr(adaptive, "WARM_UP", 1e-9)
    run(SMALL, "model=mlp model.hidden=[300] privacy=gaussian privacy.epsilon=0.01")
    sigma = dp_accounting.get_sigma_gaussian(0.01, 1e-5) * 8**0.5  # all take part in 8 rounds
    assert len({reply[NORM] for reply in replies}) == 8
    for reply in replies:
        assert reply[UPDATE].std() == pytest.approx(reply[NORM] * sigma / 0.95**0.5, rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *(f"privacy={name} participation=cyclic strategy=fedavgm" for name in MECHANISMS),
        "privacy=bsr privacy.trust=local strategy=fedadam",
        "privacy=bisr privacy.trust=distributed strategy=fedprox runtime.nodes=4",
        "privacy=gaussian participation=poisson strategy=dp_sgd privacy.trust=local",
    ],
)
def test_it_resumes(run, tmp_path, monkeypatch, words):
    words = f"{SMALL} {words} participation.per_round=2"
    folder = crashed(tmp_path / "crashed", words, monkeypatch, saved_after=4)
    resume(folder)
    whole = run(words)
    assert_same_bits(folder, whole.folder)
    assert whole.history["clip"].nunique() == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "privacy=bisr",
        "strategy=dp_sgd privacy=bsr privacy.trust=local",
        "privacy=bisr privacy.trust=distributed rounds=3",
    ],
)
def test_the_audit_passes_and_catches_a_quarter_of_the_noise(monkeypatch, words):
    words = [*words.split(), "strategy.clip=adaptive"]
    assert audit(words, trials=600).passed
    scale_noise(monkeypatch, 0.25)
    assert not audit(words, trials=600).passed


@pytest.mark.slow
@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_sites_with_budgets_are_charged_as_for_a_fixed_norm(tmp_path, run, monkeypatch, trust):
    budget = {"epsilon": 9, "delta": 1e-5, "unit": "example", "colluders": 1}
    sites = Wire(secure.make_cluster(tmp_path))
    sites.plug_in(monkeypatch)
    for site in secure.SITES:
        reading = {"target": "event", "features": ["x", "z", "ward"]}
        configure(sites.cluster.bundle(site), budget=budget, data=reading)
    result = run(
        f"runtime=flower runtime.cluster={sites.cluster.folder} runtime.secure=true",
        f"{secure.CLASS} strategy=dp_sgd strategy.clip=adaptive rounds=12 participation=all",
        "data.public={x:{center:50,scale:10},z:{center:0,scale:1},ward:[p,q,r],event:[0,1]}",
        f"privacy=gaussian privacy.epsilon=4 privacy.trust={trust} strategy.clip_start=0.001",
        "evaluate_every=0",
    )
    # The noise is secret, and may turn any one step. Their total is six deviations above this.
    assert result.history["clip"].iloc[-1] > 0.001
    assert "did not answer" not in str(result.summary["warnings"])
    spent = Ledger(sites.cluster.bundle("a") / "ledger.json", Budget(**budget)).spent()
    assert spent == pytest.approx(4, rel=1e-3)
