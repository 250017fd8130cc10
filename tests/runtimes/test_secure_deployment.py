"""Secure sums over real Flower processes: three sites on loopback."""

from contextlib import ExitStack

import numpy as np
import pytest

from fedsim.base.processes import free_port, running
from fedsim.cluster import flower, server
from tests.support.helpers import COMMAND, assert_same_model, tensors
from tests.support.secure import METHODS, SITES, assert_only_masks, make_cluster

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("secure")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("secure"), free_port()
    cluster = make_cluster(folder, port, server=f"127.0.0.1:{port}")
    with ExitStack() as stack:
        stack.enter_context(server.superlink(cluster))
        commands = {site: [*COMMAND, "cluster", "node", cluster.bundle(site)] for site in SITES}
        nodes = [stack.enter_context(running(commands[s], folder / f"{s}.log")) for s in SITES]
        yield cluster
        for node in nodes:
            node.terminate()


@pytest.mark.parametrize("method", METHODS)
def test_the_result_is_the_plain_runs_and_all_that_arrives_is_masked(
    cluster, run, monkeypatch, method
):
    pull, received = flower.Link.pull, []

    def recorded(link, message):
        if (reply := pull(link, message)) is not None and reply.has_content():
            received.append(reply)
        return reply

    monkeypatch.setattr(flower.Link, "pull", recorded)
    words = f"{METHODS[method]} evaluate_every=0"
    result = run(words, f"runtime=flower runtime.cluster={cluster.folder} runtime.secure=true")
    expected = run(words, f"data.path={cluster.folder.parent}/files")
    assert_only_masks(received)
    if method in ("fedavg", "clip21"):
        assert_same_model(expected, result, 1e-6)
    else:
        for name, found in tensors(result).items():  # the clients' own models stay at the sites
            np.testing.assert_allclose(found, tensors(expected)[name], atol=1e-9, rtol=0)
        tables = [each.coefficients.select_dtypes("number") for each in (result, expected)]
        np.testing.assert_allclose(*tables, rtol=1e-9, atol=1e-9)
