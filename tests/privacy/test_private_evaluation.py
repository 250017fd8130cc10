"""Private scales and scores, against plain statistics of the rows and dp-accounting."""

import json

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from scipy.stats import mannwhitneyu

import fedsim
from fedsim.audit.attack import audit
from fedsim.engine.experiment import resume
from fedsim.engine.loop import Loop
from fedsim.privacy import mechanism
from fedsim.privacy.mechanism import Mechanism
from tests.support.helpers import assert_same_model, save, unequal_table

pytestmark = pytest.mark.slow

ROWS = "strategy=dp_sgd participation=cyclic participation.per_round=600 privacy=gaussian"
ROWS += " rounds=10 strategy.lr=1"
COLUMNS = "age:{low:0,high:1000},dose:{low:-3,high:3},ward:[p,q]"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, rows = np.random.default_rng(0), 6000
    age, dose = rng.normal(50, 10, rows), rng.uniform(-1, 3, rows)
    y = age / 10 + dose + rng.normal(size=rows)
    frame = pd.DataFrame({"site": np.arange(rows) // 4, "age": age, "dose": dose, "y": y})
    frame = frame.assign(ward=rng.choice(["p", "q"], rows), ill=(y > 6).astype(int))
    frame.loc[::3, "dose"] = np.nan
    frame.attrs["path"] = tmp_path_factory.mktemp("evaluation") / "table.csv"
    frame.to_csv(frame.attrs["path"], index=False)
    return frame


def words(table, target="y"):
    outcome = "y:{low:-5,high:20}" if target == "y" else "ill:[0,1]"
    return (
        f"data=csv data.path={table.attrs['path']} data.client=site data.target={target} "
        f"data.features=[age,dose,ward] data.public={{{COLUMNS},{outcome}}}"
    )


def schema(result):
    with safe_open(result.folder / "model.safetensors", "numpy") as file:
        return json.loads(file.metadata()["fedsim"])["schema"]


@pytest.mark.parametrize("method", [ROWS, "privacy=gaussian rounds=1 participation=all"])
def test_scales_are_near_the_rows_own_even_from_loose_bounds(run, table, method):
    found = schema(run(words(table), method, "privacy.epsilon=50"))
    known = table[["age", "dose"]]
    np.testing.assert_allclose(found["center"][:2], known.mean(), rtol=0.05)
    np.testing.assert_allclose(found["fill"][:2], known.mean(), rtol=0.05)
    np.testing.assert_allclose(found["scale"][:2], known.std(), rtol=0.06)
    assert found["target_scale"] == pytest.approx(table["y"].std(), rel=0.06)


@pytest.mark.parametrize("target", ["y", "ill"])
def test_scores_are_the_models_own_but_for_their_noise(run, table, target):
    result = run(words(table, target), ROWS, "privacy.epsilon=20 data.test_fraction=0")
    metrics, predicted = result.summary["metrics"], result.predict(table)
    if target == "y":
        exact = ((predicted["prediction"] - table["y"]) ** 2).mean()
        assert 0 < abs(metrics["train_mse"] - exact) < 4 * metrics["train_mse_noise"] < 0.05
    else:
        exact = (predicted["prediction"].astype(int) == table["ill"]).mean()
        assert (
            0 < abs(metrics["train_accuracy"] - exact) < 4 * metrics["train_accuracy_noise"] < 0.01
        )
        well, ill = (predicted["probability_1"][table["ill"] == each] for each in (0, 1))
        auc = mannwhitneyu(ill, well).statistic / (len(ill) * len(well))
        assert metrics["train_auc"] == pytest.approx(auc, abs=0.01)


def test_all_shares_make_up_the_one_budget_and_nothing_exact_is_saved(run, table):
    result = run(words(table, "ill"), ROWS, "privacy.epsilon=1 data.validation_fraction=0.1")
    privacy = result.summary["privacy"]
    accountant = dp_accounting.pld.PLDAccountant()
    update = dp_accounting.GaussianDpEvent(privacy["noise_multiplier"])
    accountant.compose(update, privacy["participations"])
    for each in privacy["statistics"]:
        accountant.compose(
            dp_accounting.GaussianDpEvent(each["noise_multiplier"]), each["releases"]
        )
    assert accountant.get_epsilon(1e-5) == pytest.approx(1, rel=2e-3)
    assert len(privacy["statistics"]) == 3
    kinds = [" ".join(item.split()[:2]) for item in privacy["not_covered"]]
    assert kinds == ["the settings,", "the clients'", "that the", "tuning: any", "timings, and"]
    assert list(result.clients) == ["client", "train_rows", "validation_rows", "test_rows"]
    assert not (result.folder / "missing.csv").exists()
    assert not any("loss" in column or "accuracy" in column for column in result.history)


def test_a_resume_keeps_the_scales_and_spends_nothing_more(run, table, tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism.secrets, "token_bytes", lambda count: b"k" * count)  # one key
    whole, record = run(words(table), ROWS), Loop._record

    def stop(loop, line):
        if line["round"] == 3:
            raise KeyboardInterrupt
        record(loop, line)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_record", stop)
        run(words(table), ROWS)
    resumed = resume(tmp_path / "run1")
    assert_same_model(whole, resumed, 0)
    assert resumed.summary["metrics"] == whole.summary["metrics"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("evaluate_every=2", "scored once"),
        ("privacy.scale_share=0.5 privacy.score_share=0.5", "leave nothing"),
        ("privacy.scale_share=0.2 data.scale=none", "no effect"),
        ("data.public.age.low=1000", "below its `high`"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(run, table, more, cause):
    with pytest.raises(fedsim.InputError, match=cause):
        run(words(table), ROWS, more)


@pytest.mark.parametrize("method", ["strategy=dp_sgd", "strategy=clip_sgd"])
def test_the_audit_passes_and_catches_a_quarter_of_the_scores_noise(method, monkeypatch):
    asked = [method, "privacy=gaussian", "privacy.score_share=0.9", "rounds=4"]
    assert audit(asked, 600).passed
    honest = Mechanism._noisy_statistic
    monkeypatch.setattr(
        Mechanism,
        "_noisy_statistic",
        lambda self, total, *rest: total + (honest(self, total, *rest) - total) / 4,
    )
    assert not audit(asked, 600).passed


@pytest.mark.parametrize("unit", ["dp_sgd", "clip_sgd"])
@pytest.mark.parametrize("wild", [1e300, -1e300, np.nan])
def test_one_wild_unit_moves_no_sum_by_more_than_twice_its_bound(
    run, tmp_path, monkeypatch, unit, wild
):
    sums, bounds, honest = [], {}, Mechanism._noisy_statistic

    def noted(self, total, place, *rest):
        sums.append((place, np.array(total)))
        bounds[place] = self.plan.statistics[place].bound
        return honest(self, 0 * np.array(total), place, *rest)  # so both runs ask the same next

    monkeypatch.setattr(Mechanism, "_noisy_statistic", noted)
    monkeypatch.setattr(mechanism.secrets, "token_bytes", lambda count: b"k" * count)  # one key
    frame = pd.DataFrame({"site": np.arange(12) // 3, "age": 40.0, "dose": 1.0, "ward": "p"})
    frame = frame.assign(y=np.arange(12.0))
    for value in (40.0, wild):
        frame.loc[: 0 if unit == "dp_sgd" else 2, ["age", "dose"]] = value
        frame.attrs["path"] = tmp_path / "table.csv"
        frame.to_csv(frame.attrs["path"], index=False)
        method = f"strategy={unit} strategy.lr=1e-12 privacy=gaussian participation=all rounds=1"
        run(words(frame), method, "data.test_fraction=0")
    moves = [
        np.linalg.norm(a - b) / bounds[place]
        for (place, a), (_, b) in zip(sums[:3], sums[3:], strict=True)
    ]
    assert 0.1 < max(moves) <= 2


def test_clients_that_never_train_are_scored(run, table):
    metrics = run(words(table), ROWS, "data.split=clients privacy.epsilon=20").summary["metrics"]
    assert metrics["test_rows"] == 1200 and 0.8 < metrics["test_mse"] < table["y"].var()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dp_sgd", "fedavg"])
def test_secret_sampling_keeps_the_scores_that_it_pays_for(run, tmp_path, method):
    table = unequal_table(clients=60, classes=2)
    public = "a:{low:-4,high:4},b:{low:0,high:99},c:{low:-4,high:0},y:[p,q]"
    words = f"strategy={method} privacy=gaussian privacy.epsilon=8 participation=poisson rounds=5"
    result = run(
        save(table, tmp_path), words, f"participation.per_round=20 data.public={{{public}}}"
    )
    metrics = result.summary["metrics"]
    right = result.predict(table)["prediction"] == table["y"]
    exact = right.mean() if method == "dp_sgd" else right.groupby(table["site"]).mean().mean()
    assert abs(metrics["train_accuracy"] - exact) < 6 * metrics["train_accuracy_noise"]
    assert "absent" not in " ".join(result.summary["warnings"])
