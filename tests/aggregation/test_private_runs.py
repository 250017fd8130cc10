import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from fedsim.strategies.sgd.fedavg import FedAvg
from scipy import linalg

import fedsim
from fedsim.aggregation.private import Private
from fedsim.base import files
from fedsim.engine import loop
from fedsim.engine.experiment import resume
from fedsim.method.node import Node
from fedsim.participation import Cyclic
from fedsim.privacy.accounting import gaussian_sigma
from fedsim.privacy.mechanism import NoiseStream
from fedsim.training.examples import per_example
from tests.support.helpers import (
    assert_same_bits,
    assert_same_model,
    connected,
    save,
    tensors,
    unequal_table,
)
from tests.support.rounds import crashed

pytestmark = pytest.mark.slow

SMALL = "data=mixture data.clients=12 rounds=8 evaluate_every=0"
PRIVATE = {
    "central": "privacy=bsr strategy=fedavgm participation.per_round=4 participation.dropout=0.2",
    "local": "privacy=bisr privacy.bands=3 privacy.trust=local "
    "participation=uniform participation.per_round=6",
    "rows": "privacy=bisr privacy.bands=3 privacy.trust=local strategy=dp_sgd",
    "secret": "privacy=bisr privacy.delta=1e-3 "
    "participation=balls_in_bins participation.per_round=3",
}


@pytest.fixture
def releases(monkeypatch):
    """The sums that the strategy is given, by round."""
    seen, release = {}, Private._release

    def watched(private, reply):
        reply = release(private, reply)
        if "update" in reply.sums:  # and not the final scores
            seen.setdefault(private._query.round, []).append(reply["update"])
        return reply

    monkeypatch.setattr(Private, "_release", watched)
    return seen


@pytest.mark.parametrize("source", ["seed", "entropy"])
@pytest.mark.parametrize("mechanism", ["gaussian", "bisr", "bsr"])
@pytest.mark.parametrize(
    ("setting", "turns", "streams", "bound"),
    [
        ("strategy=fedavgm participation.per_round=1", [0, 3], 1, 1),
        ("strategy=fedavgm participation.per_round=3 privacy.trust=local", range(6), 3, 2),
        ("strategy=dp_sgd participation.per_round=5", [0, 3], 1, 1),
        ("strategy=dp_sgd participation.per_round=5 privacy.trust=local", [0, 3], 3, 1),
    ],
)
def test_the_noise_that_a_run_adds(
    run, releases, source, mechanism, setting, turns, streams, bound
):
    summary = run(
        f"data=mixture data.clients=3 rounds=6 {setting}",
        "model._target_=tests.support.modules.Inert",
        f"privacy={mechanism} privacy.noise_source={source} participation=cyclic",
        "" if mechanism == "gaussian" else "privacy.bands=3",
        "strategy.clip=0.5 strategy.momentum=0.6 strategy.weight_decay=0.1 evaluate_every=0",
        "privacy.score_share=0",
    ).summary
    shift = np.eye(6, k=-1)
    root = linalg.sqrtm(np.linalg.inv((np.eye(6) - 0.9 * shift) @ (np.eye(6) - 0.6 * shift))).real
    inverse_root = np.linalg.inv(root)
    strategy = {
        "gaussian": np.eye(6),
        "bsr": root - np.tril(root, -3),
        "bisr": np.linalg.inv(inverse_root - np.tril(inverse_root, -3)),
    }[mechanism]
    # Here BSR's column rises at first, and the sensitivity takes the envelope above it.
    envelope = np.tril(linalg.toeplitz(np.maximum.accumulate(strategy[::-1, 0])[::-1]))
    sensitivity = bound * np.linalg.norm(envelope[:, list(turns)].sum(axis=1))
    assert summary["privacy"]["sensitivity"] == pytest.approx(sensitivity)

    added = np.array([releases[round_][0] for round_ in range(1, 7)])
    whitened = strategy @ added / (0.5 * sensitivity * 1.081162 * np.sqrt(streams))
    # Each entry's standard error is at most √(2 / 40,000) = 0.007.
    np.testing.assert_allclose(whitened @ whitened.T / added.shape[1], np.eye(6), atol=0.045)


@pytest.fixture
def silent(monkeypatch):
    monkeypatch.setattr(NoiseStream, "at", lambda self, step: 0.0)


@pytest.mark.parametrize(
    "model",
    ["linear", "mlp model.hidden=[3]", "linear model._target_=tests.support.modules.MixesRows"],
)
def test_dp_sgd_clips_each_row_as_a_plain_loop_does(run, tmp_path, silent, model):
    table = unequal_table(clients=4, classes=3)
    settings = save(table, tmp_path), f"strategy=dp_sgd privacy=gaussian rounds=3 model={model}"
    settings += ("strategy.clip=0.8 strategy.momentum=0.5 strategy.weight_decay=0.1",)
    settings += ("privacy.noise_source=seed",)
    network = connected(*settings).federation.model.network
    assert (per_example(network) is None) == ("Mixes" in model)

    module, x = network.module, table[["a", "b", "c"]]
    x = torch.tensor(((x - x.mean()) / x.std(ddof=0)).to_numpy(np.float32))
    y = torch.tensor(pd.factorize(table["y"], sort=True)[0])
    theta = torch.tensor(network.initial) * (model != "linear")
    m = 0
    for _ in range(3):
        torch.nn.utils.vector_to_parameters(theta.clone(), module.parameters())
        g = 0
        for row in range(len(x)):
            module.zero_grad()
            torch.nn.functional.cross_entropy(module(x[[row]]), y[[row]]).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.8)
            g = g + torch.cat([p.grad.flatten() for p in module.parameters()]) / len(x)
        m = 0.5 * m + g
        theta = 0.9 * theta - 0.1 * m
    model = connected(*settings).federation.model
    np.testing.assert_allclose(model.from_tensors(tensors(run(*settings))), theta, atol=1e-5)


def test_rows_take_their_turns_and_no_more(run, monkeypatch):
    turns, train = [], fedsim.Client.answer

    def watched(client, request, cohort):
        if request.phase == "train":
            turns.append(set(cohort.starts))
        return train(client, request, cohort)

    monkeypatch.setattr(fedsim.Client, "answer", watched)
    privacy = run(SMALL, "strategy=dp_sgd privacy=bisr participation.per_round=20").summary[
        "privacy"
    ]
    assert (privacy["unit"], privacy["participations"], privacy["separation"]) == ("example", 3, 3)
    assert sorted(row for batch in turns[:3] for row in batch) == list(range(60))
    assert turns[3:] == turns[:5]


def test_a_training_reply_holds_only_the_clipped_sum(run, monkeypatch, tmp_path):
    table = unequal_table()
    table.loc[table["site"] == 3, "a"] = 1e25  # overflows in training
    contents, handle = [], Node.handle

    def watched(node, message):
        reply = handle(node, message)
        if message.content["config"]["phase"] == "train":
            contents.append(reply.content)
        return reply

    monkeypatch.setattr(Node, "handle", watched)
    result = run(
        save(table, tmp_path),
        "data.scale=none privacy=gaussian rounds=2 runtime.nodes=12 strategy.clip=0.01",
        "data.public={a:{low:0,high:1},b:{low:0,high:1},c:{low:0,high:1},y:{low:0,high:1}}",
    )
    assert {(*c["arrays"], *c["metrics"].items()) for c in contents} == {
        ("update", ("num-examples", 1))
    }
    lengths = [np.linalg.norm(c["arrays"]["update"].numpy()) for c in contents]
    assert max(lengths) <= 0.01
    assert lengths[3] == 0
    assert "train_loss" not in result.history


def test_an_empty_round_still_steps_with_a_fixed_divisor(run, releases):
    result = run(SMALL, "privacy=gaussian participation.dropout=0.9")
    assert 0 in set(result.history["clients"])
    saved = tensors(result)
    total = sum(values[0] for values in releases.values())
    assert len(releases) == 8
    np.testing.assert_allclose(np.r_[saved["weight"][0], saved["bias"]], total / 12, atol=1e-5)


@pytest.mark.parametrize("setting", [PRIVATE["secret"], "privacy=gaussian participation=poisson"])
def test_secret_cohorts_are_never_published(run, setting):
    result = run(SMALL, setting)
    privacy = result.summary["privacy"]
    assert privacy["amplification"] in ("poisson", "balls_in_bins")
    assert privacy["noise_multiplier"] < 3 * gaussian_sigma(4, privacy["delta"])
    assert list(result.history.columns) == ["round"]
    assert result.summary["updates"] is None


def test_entropy_makes_noise_and_secret_bins_differ_between_runs(run, monkeypatch):
    cohorts, cohort = [], FedAvg.cohort
    monkeypatch.setattr(FedAvg, "cohort", lambda *a: cohorts.append(list(cohort(*a))) or cohort(*a))
    first, second = (
        run(SMALL, PRIVATE["secret"], "privacy.noise_source=entropy") for _ in range(2)
    )
    assert not np.allclose(tensors(first)["weight"], tensors(second)["weight"])
    assert cohorts[:8] != cohorts[8:]
    assert "no protection" not in json.dumps(first.summary)


def test_the_statement(run, capsys):
    words = "privacy=bisr rounds=22 privacy.noise_source=entropy privacy.score_share=0"
    privacy = run("data.features=[year,continent]", words).summary["privacy"]
    assert privacy["noise_multiplier"] == pytest.approx(privacy["sensitivity"] * 1.081162, rel=1e-6)
    outside = " ".join(privacy["not_covered"])
    for item in ("scales and levels", "how many clients and rows", "tuning", "timings"):
        assert item in outside
    printed = capsys.readouterr().out
    assert "ε=4, δ=1e-05 for each client, with central trust and no amplification" in printed
    assert "This holds against anyone who sees the model" in printed


def test_each_client_is_charged_for_its_own_releases(run):
    result = run(
        SMALL,
        "privacy=gaussian privacy.trust=local participation=uniform participation.per_round=3",
    )
    clients, multiplier = result.clients, result.summary["privacy"]["noise_multiplier"]
    assert clients["releases"].sum() == 24
    assert multiplier == pytest.approx(2 * clients["releases"].max() ** 0.5 * 1.081162, rel=1e-6)
    for row in clients.query("releases > 0").itertuples():
        assert gaussian_sigma(row.epsilon, 1e-5) == pytest.approx(
            multiplier / 2 / row.releases**0.5
        )


@pytest.mark.parametrize("setting", PRIVATE)
def test_placement_does_not_change_a_seeded_run(run, setting):
    assert_same_model(
        run(SMALL, PRIVATE[setting]), run(SMALL, PRIVATE[setting], "runtime.nodes=5"), 1e-4
    )


@pytest.mark.parametrize("setting", PRIVATE)
def test_a_seeded_run_resumes_to_the_same_bits(run, tmp_path, monkeypatch, setting):
    words = f"{SMALL} {PRIVATE[setting]}"
    folder = crashed(tmp_path / "crashed", words, monkeypatch, saved_after=4)
    assert_same_bits(run(words).folder, resume(folder).folder)


@pytest.mark.parametrize("saved_after", [0, 4])
@pytest.mark.parametrize("setting", PRIVATE)
def test_an_unseeded_run_never_releases_two_values(
    tmp_path, monkeypatch, releases, setting, saved_after
):
    words = f"{SMALL} {PRIVATE[setting]} privacy.noise_source=entropy runtime.nodes=2"
    folder = crashed(tmp_path / "crashed", words, monkeypatch, saved_after)
    # As on another machine, where the same round would compute another sum.
    monkeypatch.setattr("fedsim.privacy.clipping.factors", lambda lengths, bound: 0 * lengths)
    resume(folder)
    for round_ in range(saved_after + 1, 8):
        np.testing.assert_array_equal(*releases[round_])
    assert len({values[0].tobytes() for values in releases.values()}) == 8


@pytest.mark.parametrize("setting", ["central", "local"])
def test_an_old_checkpoint_refunds_nothing(tmp_path, monkeypatch, eager_checkpoints, setting):
    words = f"{SMALL} {PRIVATE[setting]} privacy.noise_source=entropy"
    folder = crashed(tmp_path / "run", words, monkeypatch, saved_after=1)
    assert {key.stat().st_mode & 0o777 for key in folder.glob("checkpoint/*/key")} == {0o600}
    shutil.copy(folder / "checkpoint/state.safetensors", tmp_path)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # after its last round
        patch.setattr(FedAvg, "report", lambda *_: signal.raise_signal(signal.SIGINT))
        resume(folder)
    shutil.copy(tmp_path / "state.safetensors", folder / "checkpoint")
    with pytest.raises(fedsim.RunError, match="was released before"):
        resume(folder)


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda folder: (folder / "checkpoint/server/key").unlink(), "secret key"),
        (lambda folder: shutil.rmtree(folder / "checkpoint"), "spent is unknown"),
        (
            lambda folder: files.write_text(
                folder / "config.yaml",
                (folder / "config.yaml").read_text().replace("per_round: 4", "per_round: 8"),
            ),
            "Change it back",
        ),
    ],
)
def test_a_run_without_its_secrets_or_its_config_cannot_go_on(
    tmp_path, monkeypatch, tamper, message
):
    words = f"{SMALL} {PRIVATE['central']} privacy.noise_source=entropy"
    tamper(folder := crashed(tmp_path / "run", words, monkeypatch, saved_after=4))
    with pytest.raises(fedsim.InputError, match=message):
        resume(folder)


def test_a_run_cannot_be_extended_past_its_budget(run):
    with pytest.raises(fedsim.InputError, match="can't be extended"):
        resume(run(SMALL, PRIVATE["central"]).folder, ["rounds=9"])


def test_turns_are_enforced_also_across_a_resume(tmp_path, monkeypatch):
    folder = crashed(
        tmp_path / "run", f"{SMALL} privacy=bisr participation.per_round=4", monkeypatch, 4
    )
    cohort = FedAvg.cohort
    monkeypatch.setattr(FedAvg, "cohort", lambda self, round_: cohort(self, 4))
    with pytest.raises(fedsim.RunError, match="refuses round 5: one client would return within 3"):
        resume(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model._target_=tests.support.modules.with_batch_norm", r"BatchNorm1d.*Use GroupNorm"),
        ("participation=poisson", "balls_in_bins"),
        ("strategy=dp_sgd participation=uniform", "over rows"),
        ("strategy.clip=null", "needs a clip norm"),
        ("privacy.epsilon=0", "privacy.epsilon"),
        ("privacy.epsilon=nan", "privacy.epsilon"),
        ("privacy.epsilon=inf", "privacy.epsilon"),
        ("privacy.delta=1", "privacy.delta"),
        ("privacy.delta=nan", "privacy.delta"),
        ("privacy.unit=example", "Use strategy=dp_sgd"),
        ("strategy=dp_sgd privacy.unit=client", "can't protect whole clients"),
        ("model=mlp model.hidden=[100000] privacy.bands=8 privacy.memory_mb=10", "at most 2"),
        *[
            (f"strategy={name} participation=all", "no private form")
            for name in ("local", "mixed", "pooled", "flower")
        ],
    ],
)
def test_refusals(tmp_path, overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run(f"{SMALL} privacy=bisr {overrides} out={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_a_budget_without_a_mechanism_is_refused(run):
    with pytest.raises(fedsim.InputError, match="Add privacy=bisr"):
        run("privacy.epsilon=1")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", []),
        ("privacy.delta=0.01", ["is large for 1,000 clients"]),
        ("participation=all", ["Correlation can't help"]),
        ("data.clients=4", ["swamp the signal"]),
    ],
)
def test_warnings(run, overrides, expected):
    warnings = run(
        "data=mixture rounds=20 privacy=bisr privacy.noise_source=entropy", overrides
    ).summary["warnings"]
    phrases = ["is large for 1,000 clients", "Correlation can't help", "swamp the signal"]
    assert [phrase for phrase in phrases if phrase in " ".join(warnings)] == expected


def test_a_method_cannot_slip_past_the_plan_by_another_phase(run, monkeypatch):
    monkeypatch.setattr(FedAvg, "request", lambda self, state: fedsim.Request("step", state))
    with pytest.raises(fedsim.RunError, match="must have the phase `train`"):
        run(SMALL, "privacy=gaussian privacy.trust=local")


def test_a_really_private_run_sends_no_diagnostics(run, monkeypatch):
    sent, handle = set(), Node.handle

    def watched(node, message):
        reply = handle(node, message)
        sent.update([message.content["config"]["phase"], *reply.content["metrics"]])
        return reply

    monkeypatch.setattr(Node, "handle", watched)
    settings = "strategy=clip21_sgd2m privacy=gaussian privacy.trust=local"
    assert "gradient_norm" not in run(SMALL, settings, "privacy.noise_source=entropy").history
    assert not sent & {"full_gradient", "clipped"}
    assert "gradient_norm" in run(SMALL, settings, "evaluate_every=1").history


def test_rows_turns_are_enforced_also_across_a_resume(tmp_path, monkeypatch):
    folder = crashed(tmp_path / "run", f"{SMALL} privacy=bisr strategy=dp_sgd", monkeypatch, 4)
    schedule = Cyclic.schedule
    monkeypatch.setattr(Cyclic, "schedule", lambda *a: lambda r: schedule(*a)(min(r, 4)))
    with pytest.raises(fedsim.RunError, match="round 5: one example would"):
        resume(folder)


def test_an_unknown_schedule_is_refused(run):
    with pytest.raises(fedsim.InputError, match="built-in kinds"):
        run(SMALL, "privacy=bisr participation._target_=tests.support.methods.OwnSchedule")
