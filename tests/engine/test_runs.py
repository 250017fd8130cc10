"""Stopping, resuming, placement and the run folder."""

import gc
import json
import signal
import subprocess
import sys
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedsim
from fedsim.base import files
from fedsim.engine.experiment import resume
from fedsim.protocol.channel import LocalGrid
from tests.support.helpers import (
    COMMAND,
    RESULT_FILES,
    assert_same_bits,
    assert_same_model,
    fedsim_command,
    save,
    unequal_table,
)
from tests.support.rounds import (
    Crash,
    before_each_round,
    checkpointed_round,
)

METHODS = {
    "fedem": "strategy.components=3",
    "fedadam": "strategy=fedadam model=mlp rounds=12 "
    "participation=poisson participation.dropout=0.2",
    "local": "strategy=local model=mlp model.hidden=[4] participation=uniform rounds=12",
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_crash_before_any_write_resumes_to_the_same_bits(
    run, tmp_path, monkeypatch, eager_checkpoints, method
):
    replacing, writes, fatal = files.replacing, [], None

    def crashing(path):
        writes.append(path)
        if len(writes) == fatal:
            raise Crash
        return replacing(path)

    monkeypatch.setattr(files, "replacing", crashing)
    words = f"{METHODS[method]} data=mixture data.clients=20 data.rows=10"
    unbroken, total = run(words), len(writes)
    for fatal in (2, 4, total // 2, *range(total - 3, total + 1)):
        writes.clear()
        folder = tmp_path / f"crash{fatal}"
        with pytest.raises(Crash):
            fedsim.run(f"{words} out={folder}")
        assert_same_bits(unbroken.folder, resume(folder).folder)


def wait_for_rounds(process, folder, rounds):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        log = folder / "metrics.jsonl"
        if log.exists() and log.read_bytes().count(b"\n") >= rounds:
            return
        time.sleep(0.002)
    pytest.fail(f"the run ended or hung before round {rounds}")


@pytest.mark.slow
def test_sigkill_and_ctrl_c_then_resume_give_the_same_bits(tmp_path):
    words = [*METHODS["local"].split(), "rounds=2500"]
    assert fedsim_command("run", *words, "out=unbroken", cwd=tmp_path).returncode == 0
    folder, command = tmp_path / "broken", ["run", *words, "out=broken"]
    for rounds, how in [(1, signal.SIGKILL), (700, signal.SIGINT), (1900, signal.SIGKILL)]:
        with subprocess.Popen(
            [*COMMAND, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True
        ) as process:
            wait_for_rounds(process, folder, rounds)
            process.send_signal(how)
            errors = process.communicate(timeout=60)[1]
        if how == signal.SIGINT:
            assert process.returncode == 130
            assert f"fedsim resume {folder}" in errors
            assert checkpointed_round(folder) == (folder / "metrics.jsonl").read_text().count("\n")
        command = ["resume", "broken"]
    assert fedsim_command("resume", folder, cwd="/").returncode == 0
    assert_same_bits(tmp_path / "unbroken", folder)


def test_a_finished_run_can_be_extended(run):
    settings = "strategy=fedavgm evaluate_every=2"
    extended = resume(run(settings, "rounds=4").folder, ["rounds=8"])
    assert_same_bits(run(settings, "rounds=8").folder, extended.folder)
    with pytest.raises(fedsim.InputError, match="Only rounds and device"):
        resume(extended.folder, ["seed=1"])


def test_resume_refuses_changed_data_and_loses_nothing(run, tmp_path):
    table = unequal_table()
    folder = run(save(table, tmp_path), "strategy=fedavg rounds=2").folder
    table.loc[3, "a"] += 1
    save(table, tmp_path)
    with pytest.raises(fedsim.InputError, match="data have changed"):
        resume(folder, ["rounds=3"])
    assert fedsim.load(folder).config["rounds"] == 2


@pytest.mark.parametrize("lr", [3, 1e30])
def test_a_diverged_run_stops_and_keeps_a_good_checkpoint(tmp_path, eager_checkpoints, lr):
    with pytest.raises(fedsim.RunError, match=r"diverged in round \d+.*lower strategy.lr"):
        fedsim.run(f"strategy=fedavg strategy.lr={lr} out={tmp_path}/run")
    saved = load_file(tmp_path / "run/checkpoint/state.safetensors")
    assert np.abs(saved["server/parameters"]).max() < 1e6
    assert not (tmp_path / "run/summary.json").exists()


def test_a_lost_reply_leaves_its_clients_state_alone(run, monkeypatch):
    settings = "strategy=local model=mlp model.hidden=[4] strategy.shuffle=false evaluate_every=0"
    expected = run(settings, "rounds=2")
    send = LocalGrid.send_and_receive

    def lossy(grid, messages, timeout):
        lost = messages[0].content["config"]["server-round"] == 2
        replies = send(grid, messages, timeout=timeout)
        return [] if lost else replies

    monkeypatch.setattr(LocalGrid, "send_and_receive", lossy)
    result = run(settings, "rounds=3")
    assert result.summary["updates"]["dropped"] == 142
    assert_same_model(expected, result, 0)


@pytest.mark.parametrize("method", ["strategy=local model=mlp", "strategy=fedavg model=mlp"])
@pytest.mark.slow
def test_memory_stays_flat_over_rounds(run, monkeypatch, method):
    sizes = {}

    def watched(_, number):
        if number == 20:
            tracemalloc.start()
        if number in (40, 140):
            gc.collect()
            sys._clear_type_cache()  # the interpreter's own, which fills slowly up to its bound
            sizes[number] = tracemalloc.get_traced_memory()[0]

    before_each_round(monkeypatch, watched)
    try:
        data = "data=mixture data.clients=28 data.dimensions=1"
        run(data, method, "rounds=140 participation=uniform participation.per_round=14")
    finally:
        tracemalloc.stop()
    # One model is 1,540 bytes, so keeping one a round would show.
    assert sizes[140] - sizes[40] < 100 * 500


def test_the_run_folder(run):
    result = run("strategy.components=2")
    names = {path.name for path in result.folder.iterdir()}
    tables = {"coefficients.csv", "covariance.csv", "score_groups.csv"}
    assert names == {*RESULT_FILES, *tables, "config.yaml", "summary.json", "checkpoint"}
    assert (result.folder / "checkpoint").stat().st_mode & 0o777 == 0o700
    summary = fedsim.load(result.folder).summary
    assert (summary["format"], summary["strategy"], summary["clients"]) == (1, "fedem", 142)
    assert summary["rounds"] == len(result.history)
    assert summary["privacy"] is None
    with pytest.raises(fedsim.InputError, match="never overwritten"):
        fedsim.run([f"out={result.folder}"])

    (result.folder / "summary.json").write_text(json.dumps(summary | {"format": 99}))
    with pytest.raises(fedsim.InputError, match="Upgrade fedsim"):
        fedsim.load(result.folder)


def test_names_stay_text(run, tmp_path, capsys):
    names = ["=1+1", "[red]x[/blue]", "-5", "@sum(A1)", "\x1b[2Jclear", "NA"]
    table = unequal_table(clients=6)
    result = run(
        save(table.assign(site=np.array(names)[table["site"]]), tmp_path), "strategy.components=2"
    )
    written = {
        line.split(",")[0] for line in (result.folder / "clients.csv").read_text().splitlines()
    }
    assert {"'=1+1", "'@sum(A1)", "-5"} < written
    assert set(result.clients["client"]) == set(names)
    assert "\x1b" not in "".join(capsys.readouterr())


def test_an_earlier_runs_data_are_freed(run, monkeypatch):
    grids, start = [], LocalGrid.__init__
    monkeypatch.setattr(
        LocalGrid, "__init__", lambda g, nodes: grids.append(weakref.ref(g)) or start(g, nodes)
    )
    gc.disable()
    try:
        for strategy in ("clip21_sgd2m", "blend", "pooled"):
            run(f"strategy={strategy} rounds=2")
    finally:
        gc.enable()
    assert [grid() for grid in grids[:2]] == [None, None]


def test_tensorboard_has_each_round_once_after_a_resume(run):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    first = run("strategy=fedavg rounds=2 tensorboard=true")
    history = resume(first.folder, ["rounds=4"]).history
    (file,) = (first.folder / "tensorboard").iterdir()
    logged = [
        (event.step, value.tensor.float_val[0])
        for event in EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == "train_loss"
    ]
    np.testing.assert_allclose(logged, history[["round", "train_loss"]], rtol=1e-6)
