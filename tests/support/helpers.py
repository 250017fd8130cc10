"""Shared by the tests."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
from safetensors.numpy import load_file

from fedsim.config.checking import load_config
from fedsim.engine.connecting import connect
from fedsim.privacy.mechanism import NoiseStream

COMMAND = [sys.executable, "-m", "fedsim"]


def fedsim_command(*words, cwd, **options):
    return subprocess.run(
        [*COMMAND, *map(str, words)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def traced_connections(overrides, folder):
    """The hosts and ports that a run connects or sends to, with no switch of ours set."""
    if not shutil.which("strace") or set(psutil.net_if_addrs()) != {"lo"}:
        pytest.skip("needs strace, and runs only where there is no network to reach")
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "FLWR_"))}
    calls = "trace=connect,sendto,sendmsg,sendmmsg"  # a datagram needs no connection
    # strace ends only when every process that the run started has ended.
    trace = ["strace", "-f", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", folder / "trace"]
    command = [*trace, *COMMAND, "run", *overrides]
    subprocess.run(command, cwd=folder, env=plain | {"HOME": str(folder)}, check=True, timeout=240)
    found = re.findall(r'htons\((\d+)\).*?"([\d.:a-f]+)"', (folder / "trace").read_text())
    assert "53" not in dict(found)  # no name is looked up
    return {(host, int(port)) for port, host in found}


# What a private release needs for an `unequal_table` whose target is a number.
PUBLIC = "data.public={" + ",".join(f"{name}:{{center:0,scale:1}}" for name in "abcy") + "}"


def unequal_table(seed=0, clients=12, classes=None):
    """Clients of 1 to 40 rows, whose slopes differ."""
    rng = np.random.default_rng(seed)
    sizes = np.r_[1, 40, rng.integers(2, 30, clients - 2)]
    site = np.repeat(np.arange(clients), sizes)
    x = rng.normal([0, 50, -3], [1, 10, 0.1], (len(site), 3))
    slopes = np.array([1, 0.1, 5]) * rng.normal(1, 0.3, (clients, 3))
    y = (x * slopes[site]).sum(1) + rng.normal(size=len(site))
    if classes:
        y = np.array(list("pqrs"))[pd.qcut(y, classes, labels=False)]
    return pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": y})


def save(table, folder, name="table.csv"):
    """The overrides that train on all of a table with the columns `site` and `y`."""
    table.to_csv(folder / name, index=False)
    return f"data=csv data.path={folder / name} data.client=site data.target=y data.test_fraction=0"


def connected(*overrides):
    """A strategy with its federation, before the first round."""
    config = load_config([word for text in overrides for word in text.split()])
    config.strategy.federation = connect(config)
    return config.strategy


def tensors(run):
    return load_file(run.folder / "model.safetensors")


def assert_same_model(first, second, tolerance):
    first, second = tensors(first), tensors(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=tolerance, rtol=0, err_msg=name)


def coefficients(run):
    return pd.read_csv(run.folder / "coefficients.csv").set_index("term")


RESULT_FILES = ("model.safetensors", "metrics.jsonl", "clients.csv")


def assert_same_bits(first, second):
    for name in RESULT_FILES:
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def scale_noise(monkeypatch, factor):
    at = NoiseStream.at
    monkeypatch.setattr(NoiseStream, "at", lambda self, step: factor * at(self, step))


def zero(path, start=-8, count=4):
    data = bytearray(path.read_bytes())
    assert any(data[start:][:count])
    start %= len(data)
    data[start : start + count] = bytes(count)
    path.write_bytes(data)
