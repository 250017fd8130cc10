"""Echo rounds on Flower's stock SuperLink and SuperNodes, with TLS and node keys."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import last_words, running
from benchmarks.results import Result
from fedsim.base.processes import free_port
from fedsim.cluster.flower import login_keys
from fedsim.cluster.folder import certificates

CONNECTION = """
[superlink]
default = "echo"
[superlink.echo]
address = "127.0.0.1:{port}"
root-certificates = "{folder}/ca.crt"
"""
PROJECT = """
[project]
name = "echo"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "echo_app:server"
clientapp = "echo_app:client"
[tool.flwr.app.config]
nodes = {nodes}
rounds = {rounds}
numbers = {numbers}
out = "{folder}/seconds.json"
"""


def run(nodes: int, rounds: int, numbers: int) -> Result:
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        log, app = folder / "log", folder / "app"
        options = {"cwd": folder, "env": os.environ | {"FLWR_HOME": str(folder)}}
        (folder / "config.toml").write_text(CONNECTION.format(port=port, folder=folder))
        app.mkdir()
        shutil.copy(Path(__file__).with_name("echo_app.py"), app)
        project = PROJECT.format(nodes=nodes, rounds=rounds, numbers=numbers, folder=folder)
        (app / "pyproject.toml").write_text(project)

        link = stack.enter_context(running(_superlink(folder, port), log, **options))
        while not _listens(port):
            if link.poll() is not None:
                raise RuntimeError(f"The SuperLink ended:\n{last_words(log)}")
            time.sleep(0.1)
        for key in (folder / f"node{number}" for number in range(nodes)):
            private, public = login_keys()
            key.write_bytes(private)
            key.with_suffix(".pub").write_text(public)
            subprocess.run(["flwr", "supernode", "register", f"{key}.pub"], check=True, **options)
            stack.enter_context(running(_supernode(key, port), log, **options))
        subprocess.run(["flwr", "run", app, "--stream"], check=True, **options)
        if not (folder / "seconds.json").exists():  # `flwr run` exits with 0 all the same
            raise RuntimeError(f"The echo app failed:\n{last_words(log)}")
        return Result(json.loads((folder / "seconds.json").read_text()))


def _superlink(folder: Path, port: int) -> list[object]:
    names = ("ca.crt", "server.crt", "server.key")
    for name, content in zip(names, certificates("127.0.0.1"), strict=True):
        (folder / name).write_bytes(content)
    return [
        *("flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.crt"),
        *("--ssl-keyfile", "server.key", "--disable-runtime-dependency-installation"),
    ]


def _supernode(key: Path, port: int) -> list[object]:
    return [
        *("flower-supernode", "--superlink", f"127.0.0.1:{port}", "--port", free_port()),
        *("--root-certificates", "ca.crt", "--auth-supernode-private-key", key),
    ]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
