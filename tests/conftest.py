import ipaddress
import os
import sys
from pathlib import Path

import pytest

import fedsim  # switches off Flower's and Ray's calls home before anything imports them

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    try:
        local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        raise RuntimeError(f"The tests may not reach {host}.")


sys.addaudithook(_refuse_other_hosts)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEDSIM_DATA"):
        pytest.skip("FEDSIM_DATA does not name a folder of real data sets")
    return Path(os.environ["FEDSIM_DATA"]).absolute()


@pytest.fixture
def run(tmp_path):
    """Runs an experiment into a new folder. Each argument may hold several overrides."""
    folders = (tmp_path / f"run{number}" for number in range(10_000))

    def start(*overrides):
        words = [word for text in overrides for word in text.split()]
        return fedsim.run([*words, f"out='{next(folders)}'"])

    return start
