import numpy as np
import pandas as pd
import pytest
from fedsim.strategies.sgd.clip21 import Clip21
from safetensors.numpy import load_file

import fedsim
from fedsim.audit.attack import audit
from fedsim.config.checking import load_config
from fedsim.engine.experiment import resume
from fedsim.protocol import state
from fedsim.protocol.channel import LocalGrid
from fedsim.protocol.messages import Request
from fedsim.training.batched import BatchedKernel
from fedsim.training.trial import choose_path
from tests.support.helpers import (
    assert_same_bits,
    assert_same_model,
    coefficients,
    connected,
    save,
    scale_noise,
    tensors,
    unequal_table,
)
from tests.support.rounds import (
    after_each_round,
    crashed,
)

PARTIAL = "strategy=clip21_sgd2m strategy.beta_hat=0.7 strategy.batch_size=3 rounds=12 "
PARTIAL += "participation=uniform participation.per_round=5 participation.dropout=0.2"


@pytest.fixture
def three_points(tmp_path):
    """f_i = (x − a_i)² / 2: a model that is an intercept alone."""
    table = pd.DataFrame({"site": [1, 2, 3], "y": [-1.0, 0.0, 7.0]})
    return f"{save(table, tmp_path)} data.scale=none strategy.clip=1"


def test_the_first_six_iterates(run, three_points):
    settings = "strategy=clip21_sgd2m strategy.lr=0.5 strategy.beta=0.5 strategy.beta_hat=0.5"
    iterates = [tensors(run(three_points, settings, f"rounds={r}"))["bias"][0] for r in range(1, 7)]
    expected = [0.04166667, 0.12152778, 0.24334491, 0.40825135, 0.61284923, 0.85014973]
    np.testing.assert_allclose(iterates, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("leak", "is_biased"), [(0.1, False), (0.5, True)])
def test_a_regression_warns_if_its_leak_biases_it(run, three_points, leak, is_biased):
    """The longest gradient at the optimum is 5, and τ is 1."""
    result = run(three_points, f"strategy=clip21_sgd2m strategy.leak={leak} rounds=100")
    assert (abs(tensors(result)["bias"][0] - 2) > 0.01) == is_biased
    assert any("leak biases" in warning for warning in result.summary["warnings"]) == is_biased


@pytest.mark.parametrize("more", ["", "runtime.state_mb=0"])
def test_a_leak_follows_its_recursion_also_for_clients_that_sit_out(
    run, three_points, monkeypatch, more
):
    cohorts, cohort = {}, Clip21.cohort
    monkeypatch.setattr(Clip21, "cohort", lambda s, r: cohorts.setdefault(r, cohort(s, r)))
    words = "strategy=clip21_sgd2m strategy.lr=0.5 strategy.beta_hat=0.7 strategy.leak=0.2 rounds=9"
    result = run(three_points, words, more, "participation=uniform participation.per_round=2")
    x, a, v, g = 0.0, np.array([-1.0, 0.0, 7.0]), np.zeros(3), np.zeros(3)
    for round_ in range(1, 10):
        i, g = cohorts[round_], 0.8 * g
        v[i] = (v[i] + x - a[i]) / 2
        g[i] += 0.7 * np.clip(v[i] - g[i], -1, 1)
        x -= 0.5 * g.mean()
    assert tensors(result)["bias"][0] == pytest.approx(x, abs=1e-6)


def test_noise_is_shaped_for_a_leak_as_for_a_momentum(run, three_points):
    private = "privacy=bisr privacy.bands=3 privacy.noise_source=seed participation.per_round=1"
    leaky, plain, momentum = (
        run(three_points, private, "rounds=6", words).summary["privacy"]["noise_multiplier"]
        for words in (
            "strategy=clip21_sgd2m strategy.leak=0.25",
            "strategy=clip21_sgd2m",
            "strategy=fedavgm strategy.momentum=0.75",
        )
    )
    assert leaky == pytest.approx(momentum) != plain


def test_a_stale_estimate_is_named_with_its_remedy(run, three_points):
    def warned(words):
        said = run(three_points, "strategy=clip21_sgd2m rounds=30", words).summary["warnings"]
        return any("stale" in each and "strategy.leak" in each for each in said)

    assert warned("strategy.clip=0.001")
    assert not warned("strategy.clip=0.001 strategy.leak=0.3") and not warned("")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("model=mlp", (1.0, 0.1)),
        ("model=linear", (0.1, 0.5)),
        ("model=mlp privacy=gaussian", (0.1, 0.5)),
        ("model=mlp strategy.clip=0.01", (0.01, 0.5)),
    ],
)
def test_a_network_without_noise_gets_a_larger_clip(words, expected):
    strategy = load_config(["strategy=clip21_sgd2m", *words.split()]).tree["strategy"]
    assert (strategy["clip"], strategy["beta"]) == expected


def test_the_logged_gradient_norm_and_clipped_share(run, three_points):
    history = run(three_points, "strategy=clip_sgd rounds=2 strategy.clip=0.5").history
    # The gradients are 1, 0 and −7, which cancel once clipped.
    assert list(history["gradient_norm"]) == pytest.approx([2, 2])
    assert list(history["clipped_share"]) == pytest.approx([2 / 3, 2 / 3])


@pytest.mark.parametrize("state_mb", [256, 0])
def test_g_stays_the_mean_of_the_clients_g(tmp_path, monkeypatch, state_mb):
    send, gaps = LocalGrid.send_and_receive, []

    def lossy(grid, messages, timeout):
        replies = send(grid, messages, timeout=timeout)
        config = messages[0].content["config"] if messages else {"phase": ""}
        return replies[1:] if config["phase"] == "train" and config["server-round"] % 2 else replies

    def checked(strategy, round_, server):
        # Any request settles the pending changes.
        strategy.federation.ask(Request("export", {"parameters": np.zeros(1)}))
        nodes = strategy.federation.channel.grid._nodes
        own = [n.client.states.read(np.arange(len(n.client.site.train.sizes)))["g"] for n in nodes]
        gaps.append(np.abs(np.concatenate(own).mean(axis=0) - server["g"]).max())

    monkeypatch.setattr(LocalGrid, "send_and_receive", lossy)
    after_each_round(monkeypatch, checked)
    words = f"{save(unequal_table(), tmp_path)} {PARTIAL} runtime.nodes=4"
    words += f" runtime.state_mb={state_mb}"
    result = resume(crashed(tmp_path / "run", words, monkeypatch, saved_after=3))
    assert len(gaps) == 7 + 9
    assert max(gaps) < 1e-7
    assert result.history["dropped"].sum() > 12
    assert (
        np.abs(load_file(result.folder / "checkpoint/state.safetensors")["server/g"]).max() > 0.01
    )


@pytest.mark.parametrize(
    "privacy", ["", "privacy=bisr participation=cyclic", "privacy=gaussian privacy.trust=local"]
)
@pytest.mark.slow
def test_state_on_disk_gives_the_same_bits_across_a_crash(
    run, tmp_path, monkeypatch, capsys, privacy
):
    words = f"{save(unequal_table(), tmp_path)} {PARTIAL} {privacy} participation.per_round=11"
    words += " privacy.noise_source=seed" * bool(privacy)
    folder = crashed(tmp_path / "run", f"{words} runtime.state_mb=0", monkeypatch, saved_after=2)
    assert "the clients keep 384 bytes, on disk" in capsys.readouterr().err
    assert_same_bits(run(words).folder, resume(folder).folder)


def test_too_little_disk_is_refused(run, monkeypatch):
    monkeypatch.setattr(state.DiskStates, "slots_each", 10**15)
    with pytest.raises(fedsim.InputError, match="GB of disk"):
        run("strategy=clip21_sgd2m runtime.state_mb=0")


@pytest.mark.slow
def test_error_feedback_reaches_the_minimiser_and_plain_clipping_does_not(run, tmp_path):
    table = unequal_table()
    table.loc[table["site"] < 3, "y"] += 15
    design = np.c_[np.ones(len(table)), table[["a", "b", "c"]]]
    root_weights = table.groupby("site")["y"].transform("size").to_numpy() ** -0.5
    best = design @ np.linalg.lstsq(design * root_weights[:, None], table["y"] * root_weights)[0]

    def distance(strategy):
        words = f"strategy={strategy} strategy.clip=0.02 rounds=800 strategy.diagnostics=false"
        result = run(save(table, tmp_path), words, "evaluate_every=0")
        return np.abs(design @ coefficients(result)["estimate"] - best).max()

    assert distance("clip21_sgd2m") < 1e-3
    assert distance("clip_sgd") > 1


@pytest.mark.slow
def test_the_counterexample(run):
    def late_norm(method, clients):
        return (
            run(
                f"data=quadratic data.clients={clients} rounds=4000 evaluate_every=20",
                f"strategy={method}",
                "strategy.batch_size=1 strategy.clip=1 strategy.lr=0.001",
            )
            .history["gradient_norm"][-2000:]
            .mean()
        )

    ours = [late_norm("clip21_sgd2m strategy.beta=0.01", clients) for clients in (1, 16)]
    stalled = [late_norm("clip21_sgd", clients) for clients in (1, 16)]
    assert min(stalled) > 0.4
    assert 3 * ours[0] < stalled[0]
    assert 2 * ours[1] < ours[0]


def test_a_broken_gradient_changes_no_buffer(run, tmp_path):
    table = unequal_table()
    table.loc[table["site"] == 11, "a"] = 9
    result = run(
        save(table, tmp_path),
        "strategy=clip21_sgd2m rounds=3 data.scale=none",
        "model._target_=tests.support.modules.Fragile",
    )
    saved = load_file(result.folder / "checkpoint/state.safetensors")
    assert result.summary["updates"]["non_finite"] == 3
    assert not saved["clients/v"][11].any()
    np.testing.assert_allclose(saved["clients/g"].mean(axis=0), saved["server/g"], atol=1e-7)


def test_the_nonconvex_penalty(run, tmp_path):
    table = unequal_table(classes=2)
    settings = "model=nonconvex_logistic model.strength=0.3 data.scale=unit_rows rounds=5"
    ours = run(save(table, tmp_path), settings, "strategy=clip_sgd strategy.clip=99 strategy.lr=2")
    x = table[["a", "b", "c"]].to_numpy()
    x, y, w = (
        x / np.linalg.norm(x, axis=1, keepdims=True),
        (table["y"] == "q").to_numpy(),
        np.zeros(3),
    )
    for _ in range(5):
        by_row = pd.DataFrame((1 / (1 + np.exp(-x @ w)) - y)[:, None] * x)
        w = (
            w
            - 2
            * (by_row.groupby(table["site"]).mean().mean() + 0.6 * w / (1 + w**2) ** 2).to_numpy()
        )
    np.testing.assert_allclose(tensors(ours)["layer.weight"][0], w, atol=1e-5)


@pytest.mark.slow
def test_resnet_has_batch_norm_until_it_is_private(run, tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 3, 8, 8)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=x, y=np.arange(12) % 3, client=np.arange(12) % 2)
    settings = f"data=npz data.path={tmp_path}/x.npz model=resnet20 strategy=clip21_sgd2m rounds=2"
    assert tensors(run(settings))["0.1.running_mean"].any()
    assert_same_model(run(settings), run(settings, "runtime.nodes=2"), 1e-5)

    private = run(settings, rehearsal := "privacy=gaussian privacy.noise_source=seed")
    assert "0.1.running_mean" not in tensors(private)
    assert any("'full_gradient'" in item for item in private.summary["privacy"]["not_covered"])
    assert isinstance(
        choose_path(connected(settings, rehearsal).federation.model).kernel,
        BatchedKernel,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["privacy=bisr", "privacy=gaussian privacy.trust=local rounds=4 participation.per_round=71"],
)
def test_the_audit_passes_and_can_fail(monkeypatch, setting):

    words = ["strategy=clip21_sgd2m", *setting.split()]
    assert audit(words).passed
    scale_noise(monkeypatch, 0.1)
    assert not audit(words, trials=300).passed
