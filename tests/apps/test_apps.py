"""`fedsim flower`, against Flower's own simulator."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fedsim.cli import main

APPS = Path(__file__).parents[1] / "support/flower_apps"
PROJECT = """
[project]
name = "small"
version = "1"
[tool.flwr.app]
publisher = "me"
components = {serverapp = "small_app:server", clientapp = "small_app:client"}
config = {lr = 0.1, data = {name = "a"}}
"""
PREAMBLE = """
import random, time
import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()

def ask(grid, content=None):
    content = content or RecordDict()
    return list(grid.send_and_receive(Message(content, n, "query") for n in grid.get_node_ids()))
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("small_app", None)


def flower(app, *words, nodes=4):
    return main(["flower", str(app), "--nodes", str(nodes), *words])


def small(code="", project=PROJECT):
    """An app in the working folder. An assertion in its ServerApp makes the exit status 1."""
    Path("pyproject.toml").write_text(project)
    Path("small_app.py").write_text(PREAMBLE + textwrap.dedent(code))
    return "."


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_apps_give_what_flowers_simulator_gives(tmp_path):
    pytest.importorskip("ray")
    configs = {"messages": "lr=0.3", "legacy": "local.epochs=3", "stateful": "clip=1.5"}
    pairs = [w for a, c in configs.items() for w in (APPS / a, f'{c} out="{tmp_path / a}.npz"')]
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    subprocess.run(
        [sys.executable, "-m", "tests.support.flower_simulator", "4", "1", *pairs],
        env=os.environ | {"HOME": str(tmp_path)},
        check=True,
        timeout=300,
    )
    for app, config in configs.items():
        assert flower(APPS / app, "--run-config", config) == 0
        with np.load("result.npz") as ours, np.load(f"{app}.npz") as theirs:
            assert ours.files == theirs.files
            for name in theirs.files:  # replies come in any order, which changes the rounding
                np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-9, atol=1e-12)


def test_a_legacy_app_reaches_the_least_squares_fit(capsys):
    assert flower(APPS / "legacy", "-c", "local.epochs=50") == 0
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1003, 5))
    fit = np.linalg.lstsq(x, x @ np.arange(5) + rng.normal(size=len(x)))[0]
    np.testing.assert_allclose(np.load("result.npz")["weights"], fit, atol=0.02)
    assert (
        "no batching of clients, adds no privacy, and can't be resumed" in capsys.readouterr().err
    )


def test_a_failed_message_is_an_error_reply_and_changes_no_state(capsys):
    assert flower(APPS / "stateful") == 0
    with np.load("result.npz") as result:
        assert result["errors"].tolist() == [[2, 2]]
        assert result["turns"].tolist() == [[0, 4, 3], [1, 4, 2], [2, 4, 3], [3, 4, 3]]
    assert "1 of 16 replies were errors" in capsys.readouterr().err


def test_no_records_are_shared():
    code = """
        kept = RecordDict({"c": ConfigRecord({"seen": [0]})})

        @client.query()
        def query(message, context):
            message.content["c"]["seen"].append(context.node_config["partition-id"])
            kept["c"]["seen"][:] = message.content["c"]["seen"]
            return Message(kept, reply_to=message)

        @server.main()
        def main(grid, context):
            sent = RecordDict({"c": ConfigRecord({"seen": [9]})})
            assert [r.content["c"]["seen"] for r in ask(grid, sent)] == [[9, 0], [9, 1]]
            assert sent["c"]["seen"] == [9]
    """
    assert flower(small(code), nodes=2) == 0


def test_a_clients_seeds_leave_the_servers_draws_alone():
    code = """
        import torch

        def seed(number):
            random.seed(number), np.random.seed(number), torch.manual_seed(number)

        def draws():
            return [random.random(), np.random.rand(), torch.rand(()).item()]

        @client.query()
        def query(message, context):
            content = RecordDict({"c": ConfigRecord({"draws": draws()})})
            if context.node_config["partition-id"] == 1:
                seed(0)
            return Message(content, reply_to=message)

        @server.main()
        def main(grid, context):
            seed(1)
            expected = draws()
            seed(1)
            first, second = (reply.content["c"]["draws"] for reply in ask(grid)[:2])
            assert draws() == expected
            assert len({*first, *second, *expected}) == 9
    """
    assert flower(small(code)) == 0


def test_messages_from_threads_are_answered_one_at_a_time():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        busy = []

        @client.query()
        def query(message, context):
            busy.append(1)
            time.sleep(0.002)
            assert busy.pop() and not busy
            return Message(RecordDict(), reply_to=message)

        @server.main()
        def main(grid, context):
            with ThreadPoolExecutor(4) as pool:
                assert all(r.has_content() for rs in pool.map(ask, [grid] * 4) for r in rs)
    """
    assert flower(small(code)) == 0


@pytest.mark.parametrize("words", [["-c", "lr=2", "-c", "data.name='b c'"], ["-c", "own.toml"]])
def test_the_run_config_reaches_both_halves(words):
    code = """
        @client.query()
        def query(message, context):
            return Message(RecordDict({"c": ConfigRecord(context.run_config)}), reply_to=message)

        @server.main()
        def main(grid, context):
            assert ask(grid)[0].content["c"] == context.run_config == {"lr": 2, "data.name": "b c"}
            assert not grid.send_and_receive([Message(RecordDict(), 999, "query")])
    """
    Path("own.toml").write_text("lr = 2\n[data]\nname = 'b c'")
    assert flower(small(code), *words) == 0


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("pass", "gave no reply"),
        ("return message", "gave no reply"),
        ("context.run_config['lr'] = 1", "changed context.run_config"),
    ],
)
def test_a_run_with_nothing_but_errors_fails(body, reason, capsys):
    code = f"""
        @client.query()
        def query(message, context):
            {body}

        @server.main()
        def main(grid, context):
            print(ask(grid)[0].error.reason)
    """
    assert flower(small(code)) == 1
    out, err = capsys.readouterr()
    assert reason in out
    assert "Error: 4 of 4 replies were errors" in err


def test_a_failing_server_shows_where(capsys):
    assert flower(small("server.main()(lambda grid, context: 1 / 0)")) == 1
    assert "small_app.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-c", "lrr=1"], "Did you mean lr?"),
        (["-c", "lr = 1"], "KEY=VALUE pairs"),
        (["-c", "data.name=b"], "text in quotes"),
        (["-c", "lr=[1]"], "needs to be of type"),
        (["-c", "missing.toml"], "No such file"),
        (["--nodes", "0"], "at least 1"),
    ],
)
def test_bad_words_are_refused(words, message, capsys):
    assert flower(small(), *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "project", "message"),
    [
        ("", "[project", "Flower can't read"),
        ("", "[project]", "Missing [tool.flwr.app] section"),
        ("", PROJECT.replace("small_app:client", "small_app"), "names no ClientApp"),
        ("del client", PROJECT, "names no ClientApp"),
        ("server = client", PROJECT, "names no ServerApp"),
        ("import not_installed", PROJECT, "install the app's dependencies"),
        ("1 / 0", PROJECT, "on import"),
    ],
    ids=["toml", "section", "form", "attribute", "type", "dependency", "import"],
)
def test_a_broken_app_is_refused(code, project, message, capsys):
    assert flower(small(code, project)) == 2
    assert message in capsys.readouterr().err


def test_a_folder_without_an_app_is_refused(capsys):
    assert flower("nowhere") == 2
    assert "Give the folder of a Flower app" in capsys.readouterr().err


@pytest.mark.parametrize("app", ["messages", "legacy"])
def test_a_strategy_does_not_wait_for_nodes_that_never_come(app, capsys):
    assert flower(APPS / app, nodes=3) == 2
    assert "more nodes than --nodes 3" in capsys.readouterr().err
