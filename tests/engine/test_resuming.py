"""No result is lost, and no damage goes unnoticed."""

import errno
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim.base import files
from fedsim.cli import main
from fedsim.engine.experiment import resume
from fedsim.protocol.channel import LocalGrid
from tests.support.helpers import PUBLIC, assert_same_model, save, unequal_table, zero

SMALL = "data=mixture data.clients=6 data.rows=10 evaluate_every=2"
PRIVATE = "privacy=gaussian privacy.noise_source=entropy participation=all evaluate_every=0"
RUN = Path("run")


class Kill(BaseException):
    pass


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupted(command, round_=3, event=lambda: signal.raise_signal(signal.SIGINT)):
    """The command's exit status, when `event` happens in that round."""
    send, pending = LocalGrid.send_and_receive, [event]

    def eventful(grid, messages, timeout):
        if pending and messages[0].content["config"]["server-round"] == round_:
            pending.pop()()
        return send(grid, messages, timeout=timeout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalGrid, "send_and_receive", eventful)
        return main(command.split())


def stop(words):
    assert interrupted(f"run {words} rounds=8 out=run") == 130


def last_command(text):
    return shlex.split(text.strip().splitlines()[-1])[1:]


def test_a_stopped_extension_leaves_the_result_and_can_end_where_it_is(capsys):
    first = fedsim.run(f"{SMALL} strategy=fedavg rounds=2 out=run")
    history = first.history
    assert interrupted("resume run rounds=3000000", 5) == 130
    kept = fedsim.load(RUN)
    assert (kept.config, kept.summary) == (first.config, first.summary)
    assert kept.history.equals(history)
    assert interrupted("resume run", 7) == 130  # it remembers where it was going
    assert resume(RUN, ["rounds=2"]).history.equals(history)
    assert main(["resume", "run", "rounds=4"]) == 2
    assert main(last_command(capsys.readouterr().err)) == 0
    unbroken = fedsim.run(f"{SMALL} strategy=fedavg rounds=7 out=unbroken")
    assert fedsim.load(RUN).config["rounds"] == 7
    for name in ("model.safetensors", "metrics.jsonl", "clients.csv"):
        assert (RUN / name).read_bytes() == (unbroken.folder / name).read_bytes()


def test_a_kill_among_the_new_results_leaves_the_old_or_the_new(monkeypatch):
    runs = {n: fedsim.run(f"{SMALL} strategy=fedavg rounds={n} out=whole{n}") for n in (2, 4)}
    replace, left, seen = Path.replace, [0], set()

    def fatal(path, target):
        left[0] -= 1
        if left[0] == 0:
            raise Kill
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fatal)
    for moves in (2, 4, 7, 8, 10, 12):
        folder, left[0] = shutil.copytree("whole2", f"killed{moves}"), moves
        with pytest.raises(Kill):
            resume(folder, ["rounds=4"])
        found = fedsim.load(folder)
        expected = runs[found.summary["rounds"]]
        seen.add(found.summary["rounds"])
        assert found.config["rounds"] == expected.config["rounds"]
        assert found.history.equals(expected.history) and found.clients.equals(expected.clients)
        assert_same_model(resume(folder), runs[4], 0)
        assert not list(Path(folder).rglob(".*"))
    assert seen == {2, 4}


@pytest.mark.parametrize(
    "method",
    [
        "strategy=fedem strategy.components=2",
        "strategy=finetune",
        "strategy=flower",
        f"strategy=fedavg {PRIVATE}",
        f"strategy=fedavg {PRIVATE} privacy.trust=local",
    ],
)
def test_any_stopped_run_can_be_finished_by_the_command_in_the_error(method):
    stop(f"{SMALL} {method}")
    with pytest.raises(fedsim.InputError, match="rounds=3") as error:
        fedsim.load(RUN)
    assert main(last_command(str(error.value))) == 0
    result = fedsim.load(RUN)
    assert result.summary["rounds"] == result.config["rounds"] == len(result.history) == 3
    if "privacy" in method or "finetune" in method:
        assert "3 of its 8 planned rounds" in " ".join(result.summary["warnings"])
        assert main(["resume", "run", "rounds=9"]) == 2
    if "privacy" in method:  # a finished release has no key to go on with
        assert main(["resume", "run", "rounds=8"]) == 2
    if "finetune" in method:
        assert resume(RUN, ["rounds=8"]).summary["rounds"] == 8


def test_a_diverged_run_can_be_finished(capsys):
    assert main(f"run {SMALL} strategy=fedavg strategy.lr=3 out=run".split()) == 1
    assert main(last_command(capsys.readouterr().err)) == 0


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint/state.safetensors", lambda path: zero(path, -24, 24)),
        ("checkpoint/state.safetensors", lambda path: edit(path, b'round\\": 3', b'round\\": 2')),
        ("metrics.jsonl", lambda path: os.truncate(path, 20)),
        ("metrics.jsonl", lambda path: edit(path, b'"round": 2', b'"round": 7')),
        ("metrics.jsonl", Path.unlink),
        ("checkpoint/plan.json", lambda path: edit(path, b'"epsilon": 4', b'"epsilon": 1')),
        ("checkpoint/server/key", lambda path: zero(path, 3)),
        ("checkpoint/node0/state_0.bin", lambda path: zero(path, 0, path.stat().st_size)),
    ],
)
@pytest.mark.slow
def test_damage_is_noticed(name, damage):
    stop(f"{SMALL} strategy=clip21_sgd2m {PRIVATE} runtime.state_mb=0")
    whole = (RUN / name).read_bytes()
    damage(RUN / name)
    with pytest.raises(fedsim.InputError, match=f"{name}.* damaged"):
        resume(RUN)
    (RUN / name).write_bytes(whole)
    assert resume(RUN).summary["rounds"] == 8


def test_a_damaged_model_is_noticed_and_can_be_written_again(tmp_path):
    result = fedsim.run(f"{save(unequal_table(), tmp_path)} strategy=pooled out=run")
    expected = result.predict("table.csv")
    zero(RUN / "model.safetensors")
    with pytest.raises(fedsim.InputError, match=r"damaged.*delete summary\.json"):
        result.predict("table.csv")
    (RUN / "summary.json").unlink()
    assert resume(RUN).predict("table.csv").equals(expected)


def test_a_shortened_history_is_not_reported(capsys):
    fedsim.run(f"{SMALL} strategy=fedavg rounds=2 out=run")
    (RUN / "metrics.jsonl").write_text('{"round": 1}\n')
    assert main(["report", "run"]) == 2
    assert "cut short" in capsys.readouterr().err


def test_results_follow_the_umask_and_a_refusal_is_named(monkeypatch):
    before = os.umask(0o027)
    try:
        fedsim.run(f"{SMALL} strategy=pooled out=run")
    finally:
        os.umask(before)
    modes = {path.name: path.stat().st_mode & 0o777 for path in RUN.iterdir()}
    assert modes.pop("checkpoint") == 0o700 and set(modes.values()) == {0o640}

    def denied(path, *_):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(fedsim.InputError, match="permission"):
        patch.setattr(Path, "open", denied)
        files.read_arrays(RUN / "model.safetensors")


@pytest.mark.parametrize("privacy", ["", f"{PRIVATE} {PUBLIC}"])
def test_moved_data_are_followed_if_they_are_the_same(tmp_path, privacy):
    stop(f"{save(unequal_table(), tmp_path)} strategy=fedavg {privacy}")
    Path("table.csv").rename("moved.csv")
    save(unequal_table(seed=1), tmp_path, "other.csv")
    with pytest.raises(fedsim.InputError, match=r"resume \S+ data.path=NEW_PATH"):
        resume(RUN)
    with pytest.raises(fedsim.InputError, match="data have changed"):
        resume(RUN, ["data.path=other.csv"])
    result = resume(RUN, ["data.path=moved.csv"])
    assert result.config["data"]["path"] == str(tmp_path / "moved.csv")
    if privacy:  # a finished release can't be changed
        return
    Path("moved.csv").rename("table.csv")
    again = resume(RUN, ["data.path=table.csv"])
    assert again.config["data"]["path"] == str(tmp_path / "table.csv")


def test_a_resume_removes_what_a_kill_left():
    stop(f"{SMALL} strategy=fedavg {PRIVATE}")
    for name in (".tmpAb12Cd", "server/releases/.00000009.safetensors.part"):
        (RUN / "checkpoint" / name).write_text("half")
    assert not list(resume(RUN).folder.rglob(".*"))


def out_of_memory():
    np.empty(2**50)


def out_of_torchs_memory():
    import torch

    torch.empty(2**50)


def read_only():
    raise OSError(errno.EROFS, os.strerror(errno.EROFS), "run/file")


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (out_of_memory, "not enough memory"),
        (out_of_torchs_memory, "not enough memory"),
        (read_only, "read-only"),
        (lambda: RUN.rename("moved"), "was moved"),
    ],
)
def test_a_failure_of_the_machine_says_how_to_go_on(capsys, event, message):
    assert interrupted(f"run {SMALL} strategy=fedavg rounds=4 out=run", event=event) == 1
    said = capsys.readouterr().err
    assert message in said and "fedsim resume" in said
    assert resume(RUN if RUN.exists() else "moved").summary["rounds"] == 4


def test_a_full_disk_loses_nothing(capsys):
    resource = pytest.importorskip("resource")
    fedsim.run(f"{SMALL} strategy=local model=mlp rounds=2 out=run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        status = main(["resume", "run", "rounds=3"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "state.safetensors can't be written" in capsys.readouterr().err
    assert json.loads((RUN / "summary.json").read_text())["rounds"] == 2
    assert not list(RUN.rglob(".*"))
    assert resume(RUN).summary["rounds"] == 3
