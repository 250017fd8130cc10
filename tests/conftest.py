import gc
import ipaddress
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import fedsim  # noqa: F401  switches off Flower's and Ray's calls home before anything imports them
from fedsim.privacy import mechanism
from tests.support.fixtures import eager_checkpoints, own_cache, real_data, run, train  # noqa: F401

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Subprocesses and Ray's actors find tests.support too, where a `_target_` names it.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)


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

# A shell's background job ignores Ctrl-C, and so would the processes that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each full collection of garbage walks all of torch and transformers, for half a second.
gc.set_threshold(20_000)

# No test can cut the power, so this process needn't wait for the disk. Those that it starts do.
os.fsync = lambda descriptor: None

LONGEST_FIRST = ["hospitals", "secure", "ray", "outages"]  # of the groups that share processes


def pytest_collection_modifyitems(items):
    """The long tests go first, so that the quick ones even out the workers at the end."""

    def place(item):
        group = item.get_closest_marker("xdist_group")
        if group and group.args[0] in LONGEST_FIRST:
            return LONGEST_FIRST.index(group.args[0])
        return len(LONGEST_FIRST) + (item.get_closest_marker("slow") is None)

    items.sort(key=place)


def pytest_collection_finish():
    gc.freeze()


# A release takes its noise key from the operating system. Here each test and each fixture has
# a stream of keys of its own, the same in every run, so that none fails by an unlucky draw.
_keys = random.Random()
mechanism.secrets = SimpleNamespace(token_bytes=_keys.randbytes)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    _keys.seed(f"{request.node.name} {fixturedef.argname}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _keys.seed(item.name)
