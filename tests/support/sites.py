"""A study for the tests: its members' folders, and its sites' workers in this process."""

import itertools
import json
import re
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from safetensors import safe_open

from fedsim.cluster import exchange, flower, joining
from fedsim.cluster.analyst import Analyst
from fedsim.cluster.folder import INVITATION, Invitation, add_members, initialise
from fedsim.site.charter import CARD, CHARTER
from fedsim.site.lasting import LastingStates
from fedsim.site.settings import Site
from fedsim.site.worker import Worker

# Each run is judged by itself, on the whole file, with any method and with or without masks.
LAX = {"columns": "all", "methods": None, "secure": False, "budget": None}


@dataclass
class Members:
    server: Path
    folder: Path  # the analyst's
    sites: list[str]

    def bundle(self, site):
        return self.folder.parent / site

    def join(self, name, **role):
        joining.join(self.bundle(name), Invitation.read(self.server / INVITATION), **role)

    def pin(self, *names):
        add_members(self.server, [self.bundle(name) / CARD for name in names])
        for name in names:
            joining.trust(self.bundle(name), self.server / CHARTER)


def founded(folder, address, sites, link_port=9091, files=None, analysts=("ana",)):
    """With `files`, a folder of SITE.csv, the sites are as they come. Without, they are `LAX`."""
    server = initialise(folder / "server", address, link_port).folder
    members = Members(server, folder / analysts[0], list(sites))
    for site in sites:
        members.join(site, data=files and files / f"{site}.csv")
        if files is None:
            configure(members.bundle(site), **LAX)
    for analyst in analysts:
        members.join(analyst, is_analyst=True)
    members.pin(*sites, *analysts)
    return members


def configure(bundle, **changes):
    """A site that is given a budget, and no methods, answers only runs with its own noise."""
    stored = yaml.safe_load((bundle / "site.yaml").read_text())
    stored["data"] |= changes.pop("data", {})
    if "budget" in changes:
        changes.setdefault("methods", [] if changes["budget"] else None)
    (bundle / "site.yaml").write_text(yaml.safe_dump(stored | changes, sort_keys=False))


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
    """In place of the link. `tamper(site, content, deliver)` gives a reply, or None to lose it."""

    def __init__(self, cluster):
        self.cluster, self.workers, self.offline = cluster, {}, set()
        self.tamper = lambda site, content, deliver: deliver(content)
        self._replies, self._ids = {}, map(str, itertools.count())

    def plug_in(self, monkeypatch):
        monkeypatch.setattr(Analyst, "connected", lambda analyst: self._connected(analyst))
        monkeypatch.setattr(exchange, "pause", lambda *_, **__: time.sleep(0.0005))
        return self

    def restart(self, site):
        self.workers.pop(site, None)

    def deliver(self, site, content):
        if site not in self.workers:
            self.workers[site] = Worker(Site.open(self.cluster.bundle(site)))
        return self.workers[site].answer(flower.as_message(content), self.analyst)

    def _connected(self, analyst):
        self.analyst, self.id, self.keys = analyst.name, next(self._ids), {}
        self.known_to_differ = set()
        return nullcontext(self)

    def online(self):
        return {site: (site, "") for site in self.cluster.sites if site not in self.offline}

    def push(self, contents, seconds):
        ids = {site: next(self._ids) for site in contents}
        for site, content in contents.items():
            reply = self.tamper(site, content, lambda sent, site=site: self.deliver(site, sent))
            self._replies[ids[site]] = reply
        return ids

    def pull(self, ids):
        replies = {name: self._replies[name] for name in ids if self._replies[name] is not None}
        return {name: r.error if r.has_error() else r.content for name, r in replies.items()}
