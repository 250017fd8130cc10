"""A cluster's sites for the tests: their bundles, and their workers in this process."""

import itertools
import json
import re
from contextlib import contextmanager

import numpy as np
import yaml
from flwr.app import Message, MessageType
from safetensors import safe_open

from fedsim.cluster.node import Worker
from fedsim.site.run import LastingStates
from fedsim.site.settings import Site


def configure(bundle, **changes):
    stored = yaml.safe_load((bundle / "site.yaml").read_text())
    stored["data"] |= changes.pop("data", {})
    (bundle / "site.yaml").write_text(yaml.safe_dump(stored | changes))


def unscored_if_private(*texts):
    """The words of a run, without `evaluate_every` if it is private, as that is then refused."""
    if not any("privacy=" in text for text in texts):
        return texts
    return [re.sub(r"\bevaluate_every=\d+", "", text) for text in texts]


def ledger(bundle):
    return json.loads((bundle / "ledger.json").read_text())["runs"]


def assert_g_is_the_mean(run_folder, bundles):
    """Clip21's invariant, from the server's checkpoint and the disks of one-client sites."""
    with safe_open(run_folder / "checkpoint/state.safetensors", "numpy") as file:
        g, progress = file.get_tensor("server/g"), json.loads(file.metadata()["fedsim"])
    zero, own = np.zeros(len(g), np.float32), []
    for bundle, accepted in zip(bundles, progress["accepted"], strict=True):
        states = LastingStates({"v": zero, "g": zero}, 1, bundle / "runs" / progress["run"])
        states.begin(0, accepted)
        own.append(states.read(np.array([0]))["g"][0])
    assert np.abs(g).max() > 1e-3
    np.testing.assert_allclose(np.mean(own, axis=0), g, atol=1e-6)


class Wire:
    """Stands in for Flower. `tamper(site, content, deliver)` gives a reply, or None to lose it."""

    def __init__(self, cluster):
        self.cluster, self.workers, self.offline = cluster, {}, set()
        self.tamper = lambda site, content, deliver: deliver(content)
        self._replies, self._ids = {}, itertools.count()

    def restart(self, site):
        self.workers.pop(site, None)

    def deliver(self, site, content):
        if site not in self.workers:
            self.workers[site] = Worker(Site.open(self.cluster.bundle(site)))
        return self.workers[site].answer(Message(content, 1, MessageType.TRAIN))

    @contextmanager
    def submitted(self):
        yield self

    def close(self):
        pass

    def online(self):
        return {site: (site, "") for site in self.cluster.sites if site not in self.offline}

    def push(self, site, content, seconds):
        pushed = next(self._ids)
        self._replies[pushed] = self.tamper(site, content, lambda sent: self.deliver(site, sent))
        return pushed

    def pull(self, pushed):
        return self._replies[pushed]
