"""Whole private runs, in which one unit is changed: the sum before noise must hardly move."""

import json

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

import fedsim
from fedsim.privacy.mechanism import Mechanism, NoiseStream
from tests.support.leaky_modules import LOUD
from tests.support.methods import Stepping

CLIP = 0.5
METHODS, LEAKY = "tests.support.methods", "tests.support.leaky_modules"


@pytest.fixture
def sums(monkeypatch):
    """Before their noise. Every run is then given the same releases, as in the privacy proof."""
    seen = []

    def release(mechanism, total, *_):
        seen.append(np.array(total))
        return np.full(len(total), 0.1, np.float32)

    monkeypatch.setattr(Mechanism, "update", release)
    return seen


@pytest.fixture
def own_method(tmp_path, monkeypatch):
    (tmp_path / "conf/strategy").mkdir(parents=True)
    block = {"_target_": f"{METHODS}.Stepping", "client": {"_target_": f"{METHODS}.Centring"}}
    (tmp_path / "conf/strategy/own.yaml").write_text(json.dumps(block | {"clip": 1}))
    monkeypatch.chdir(tmp_path)


def movement(run, sums, path, tables, client, words):
    """The furthest that a round's sum moves between the two tables, and the stated bound."""
    for x, y in tables:
        np.savez(path, x=x, y=y, client=client)
        privacy = run(
            f"data=npz data.path={path} data.scale=none data.test_fraction=0 data.task=regression",
            "partition=natural privacy=gaussian privacy.noise_source=entropy participation=all",
            "data.public={y:{center:0,scale:1}} privacy.score_share=0",
            f"rounds=2 strategy.clip={CLIP} {words}",
        ).summary["privacy"]
    before, after = np.split(np.array(sums, np.float64), 2)
    return np.linalg.norm(before - after, axis=1).max(), privacy["sum_bound"]


MODULES = [
    "with_pre_hook",
    "with_own_forward",
    "with_penalty",
    "with_torchs_layers_alone",
    "Remembers",
]
CASES = [
    *[
        (f"strategy={strategy} model._target_={LEAKY}.{module}", 40)
        for module in MODULES
        for strategy in ("fedavg strategy.epochs=3 strategy.lr=0.5", "dp_sgd")
    ],
    (f"strategy=clip21_sgd2m model._target_={LEAKY}.with_pre_hook", 40),
    ("strategy=own model=linear", 40),
    *[(f"strategy={name} model=mlp", 300) for name in ("fedadam", "fedprox", "clip_sgd")],
    ("strategy=clip21_sgd2m model=nonconvex_logistic", 20_000),
    ("strategy=dp_sgd model=mlp model.hidden=[3]", 100_000),
    ("strategy=fedavgm model=linear", 100_000),
]


@pytest.mark.parametrize(("words", "rows"), CASES)
@pytest.mark.slow
def test_one_units_values_move_the_sum_by_two_bounds_at_most(
    run, sums, own_method, tmp_path, words, rows
):
    rng = np.random.default_rng(CASES.index((words, rows)))
    x = rng.normal(1, 0.3, (rows, 3)).astype(np.float32)
    y = rng.normal(3, 1, rows).astype(np.float32)
    client = np.arange(rows) // 2
    changed = rng.integers(rows // 4)  # early, so that many units come after it
    unit = np.arange(rows) == changed if "dp_sgd" in words else client == client[changed]
    other = np.where(unit[:, None], LOUD * rng.uniform(1, 2, 3), x), np.where(unit, -LOUD, y)
    tables = (x, y), tuple(array.astype(np.float32) for array in other)
    moved, bound = movement(run, sums, tmp_path / "rows.npz", tables, client, words)
    assert 0 < moved <= 2 * bound
    assert CLIP <= bound < 1.00001 * CLIP


@pytest.mark.parametrize("rows", [49_153, 100_000])
def test_no_row_tips_the_rounding_of_the_others(run, sums, tmp_path, rows):
    # At zero, a row's gradient is −y (x, 1). Once the sum is at 2¹⁴ clips, each later term is
    # half of float32's spacing just above that, and a whole spacing just below it.
    x, y = np.zeros((rows, 1), np.float32), np.full(rows, CLIP * 2.0**-10, np.float32)
    y[: 2**15] = CLIP / 2
    y[2**15 :] *= 0.75
    zeroed = np.r_[np.float32(0), y[1:]]
    words = "strategy=dp_sgd model=linear rounds=1"
    tables = (x, y), (x, zeroed)
    moved, bound = movement(run, sums, tmp_path / "rows.npz", tables, np.zeros(rows, int), words)
    assert moved == pytest.approx(CLIP / 2, rel=1e-6)
    assert moved <= bound


def test_a_penalty_is_each_clients_own_without_privacy_too(run):
    words = f"data=mixture data.clients=6 model._target_={LEAKY}.with_penalty rounds=2"
    words += " strategy=fedavg strategy.lr=0.001"
    scores = [run(words, f"runtime.nodes={n}").summary["metrics"]["train_mse"] for n in (1, 6)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)


@pytest.mark.parametrize("hook", ["check", "report"])
def test_the_core_lists_own_models_and_what_was_asked(run, own_method, monkeypatch, hook):
    def asking(strategy, *_):
        strategy.federation.ask(fedsim.Request("total"))
        return fedsim.Report()

    words = "data=mixture data.clients=6 strategy=own privacy=gaussian rounds=2"
    before = run(words).summary["privacy"]["not_covered"]
    monkeypatch.setattr(Stepping, hook, asking)
    result = run(words, f"strategy.client._target_={METHODS}.Personalised")
    first, second = (
        item for item in result.summary["privacy"]["not_covered"] if item not in before
    )
    assert "'total'" in first and "personal/" in second


def test_a_strategy_that_reads_the_replies_itself_is_refused(run):
    with pytest.raises(fedsim.InputError, match=r"Peeking\.aggregate_train could use the replies"):
        run(f"privacy=gaussian strategy._target_={METHODS}.Peeking")


@pytest.mark.slow
def test_the_statement_gives_epsilon_for_replaced_values(run, monkeypatch):
    monkeypatch.setattr(NoiseStream, "at", lambda self, step: 0.0)
    words = "data=mixture data.clients=12 rounds=4 privacy=gaussian"
    words += " privacy.noise_source=entropy privacy.score_share=0"
    privacy = run(words, "strategy=dp_sgd").summary["privacy"]
    curve = pld.from_gaussian_mechanism(1.081162, sensitivity=2, value_discretization_interval=1e-3)
    expected = curve.get_epsilon_for_delta(1e-5)
    assert privacy["replacement_epsilon"] == pytest.approx(expected, abs=0.005)
    assert "differ in one row's values, ε is about 9.08 at the same δ." in privacy["guarantee"]
    assert run(words, "privacy.trust=local").summary["privacy"]["replacement_epsilon"] == 4

    sampled = run(words, "participation=poisson participation.per_round=3").summary["privacy"]
    curve = pld.from_gaussian_mechanism(
        sampled["noise_multiplier"], sensitivity=2 * 4**0.5, value_discretization_interval=1e-3
    )
    assert sampled["replacement_epsilon"] == pytest.approx(curve.get_epsilon_for_delta(1e-5), 1e-3)
    assert "and 8 at δ=0.000562 with it" in sampled["guarantee"]  # (1 + e⁴) δ, rounded up
