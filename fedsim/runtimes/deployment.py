"""Nodes at the sites of a Flower deployment, each of which keeps its own data and state."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from flwr.serverapp import Grid
from pydantic import StrictBool

from fedsim.base import console
from fedsim.base.errors import InputError, RunError, listed, suggest
from fedsim.base.settings import REQUIRED, Count, Names, Positive
from fedsim.cluster.agreement import (
    check_secure_run,
    check_secure_sites,
    compare_sites,
    refuse_other_codes,
    take_census,
)
from fedsim.cluster.analyst import Analyst, Link
from fedsim.cluster.exchange import reaching
from fedsim.cluster.grid import Introductions, SiteGrid, recall_introductions, run_of
from fedsim.cluster.rehearsal import throw_away
from fedsim.config.config import Config, Runtime
from fedsim.data.partition import Auto, Natural
from fedsim.data.public import require_public
from fedsim.data.spelling import natural_categories
from fedsim.data.statistics import Description
from fedsim.data.tables import level_order
from fedsim.method.federation import Census
from fedsim.runtimes.local import findings, simulated_data
from fedsim.site.allowed import PATHS, describes
from fedsim.site.charter import FEWEST_SITES

Reached = tuple[Link, list[str], Callable[[], None]]  # as `throw_away` gives it


@dataclass(kw_only=True)
class FlowerRuntime(Runtime):
    cluster: Path | None
    sites: Names | None
    min_nodes: Count | None
    wait: Positive
    deadline: Positive
    secure: StrictBool | Literal["auto"] = False

    deployed = True

    def __post_init__(self) -> None:
        self._resuming = False
        self._recalled: Introductions = {}
        self._run: str | None = None
        self._keeper = self  # of the connection, which in an open study outlasts this run

    def recall(self, secrets_folder: Path) -> None:
        self._resuming, self._recalled = True, recall_introductions(secrets_folder)
        self._run = run_of(secrets_folder)

    def masks_sums(self) -> bool:
        return self.secure is True

    def adapt(self, tree: dict[str, Any]) -> None:
        if self.secure == "auto":
            sites = () if self.cluster is None else Analyst.open(self.cluster).charter.sites
            self.secure = len(sites) >= FEWEST_SITES
            tree["runtime"] = tree["runtime"] | {"secure": self.secure}
        if self.cluster is not None:
            tree["runtime"] = tree["runtime"] | {"cluster": str(self.cluster)}
            if tree["data"].get("path") == REQUIRED:  # it stands for the sites' files, one each
                tree["data"] = tree["data"] | {"path": str(self.cluster / "sites")}
            if tree["data"].get("factory") == REQUIRED:  # each site's operator names one
                tree["data"] = tree["data"] | {"factory": None}

    @contextmanager
    def session(self) -> Iterator[None]:
        self._reached: dict[int | None, Reached] = {}  # by the size of a throw-away cluster
        self._release: SiteGrid | None = None  # whose sites hold a secret key
        with ExitStack() as self._cleanup:
            yield
            if self._release is not None:  # a run that has stopped needs the keys to resume
                self._release.finish()

    def hold(self, config: Config) -> None:
        if self.cluster is not None:
            self._reach(None)

    def join_study(self, first: Runtime) -> None:
        assert isinstance(first, FlowerRuntime)
        self._keeper = first

    def open(self, config: Config) -> tuple[Grid, Census]:
        if config.privacy is not None and not config.data.public:
            self._ask_for_public(config)
        if self.secure:
            check_secure_run(config)
        tree = {key: value for key, value in config.tree.items() if key not in ("out", "runtime")}
        if self.cluster is None:
            return self._rehearse(config, tree)
        _refuse_partitions(config)
        tree["data"] = {k: v for k, v in tree["data"].items() if k not in PATHS}
        if "factory" in tree["data"] and tree["data"]["factory"] is None:
            del tree["data"]["factory"]
        del tree["workdir"]
        grid = self._join(config, *self._keeper._reach(None))
        # A resume must find the same sites.
        config.tree["runtime"] = config.tree["runtime"] | {"sites": grid.sites}
        census, self._settled = take_census(grid, tree, self.masks_sums(), self._run)
        self._grid, sites = grid, grid.sites
        self._release = None if config.privacy is None else grid
        if (name := config.data.test_client) is not None and not (
            0 < census.population < len(census.names)
        ):
            others = suggest(name, census.names) if census.population else "No other is left."
            raise InputError(f"data.split: {name} can't be left out. {others}")
        if config.strategy.nodes(len(sites), census.population) != len(sites):
            raise InputError(
                f"strategy={config.strategy_name} can't run on {len(sites)} sites with "
                f"{census.population:,} clients: it needs one site, or one client a site."
            )
        return grid, census

    def compare_sites(
        self, config: Config, told: list[Description], whole: list[Description], target: str
    ) -> list[str]:
        """As `local.findings`. A rehearsal has compared its clients already."""
        if self.cluster is None:
            return []
        orders = level_order.site_warnings(dict(zip(self._grid.sites, told, strict=True)), target)
        if "columns" not in told[0]:
            return orders
        # A cohort's table is how an analyst learns of the sites' codes.
        if not config.data.public and not describes(config.tree):
            refuse_other_codes(self._grid.sites, told, self._settled)
        if config.privacy is not None or len(told) < 2:  # a verdict has no noise
            return []
        whole = [] if config.data.public else whole
        return orders + compare_sites(self._grid, told, whole, target, self._resuming)

    def _ask_for_public(self, config: Config) -> NoReturn:
        if self.cluster is None:
            simulated_data(config)  # it writes the form for a user's own data
        elif (features := getattr(config.data, "features", None)) is not None:
            formula = config.data.parsed_formula
            names = [n for v in formula.variables for n in v.names] if formula else features
            require_public(dict.fromkeys([*names, config.data.target_name]), config.data)
        raise InputError(
            "On a cluster, a private run can't learn its columns' scales and levels from the "
            "data. Give each as a public value, the target too, as in "
            "'data.public={age:{center:55,scale:10},sex:[f,m],outcome:[no,yes]}'."
        )

    def _rehearse(self, config: Config, tree: dict[str, Any]) -> tuple[Grid, Census]:
        dataset, known = simulated_data(config)
        known.warnings += findings(dataset, config, self._resuming)
        del dataset
        grid = self._join(config, *self._keeper._reach(len(known.bounds) - 1))
        told = take_census(grid, tree, self.masks_sums())[0]
        return grid, replace(known, scored=told.scored, most_groups=told.most_groups)

    def _reach(self, count: int | None) -> Reached:
        """The real sites, or so many throw-away ones."""
        if count in self._reached:
            return self._reached[count]
        if count is not None:
            console.say(f"Starting a throw-away cluster of {count} nodes on loopback")
            self._reached[count] = self._cleanup.enter_context(throw_away(count, self.masks_sums()))
        else:
            assert self.cluster is not None
            analyst = Analyst.open(self.cluster)
            link = self._cleanup.enter_context(analyst.connected())
            self._reached[count] = link, list(analyst.charter.sites), lambda: None
        return self._reached[count]

    def _join(
        self, config: Config, link: Link, known: list[str], check: Callable[[], None]
    ) -> SiteGrid:
        if not (names := self.sites or known):
            raise InputError("The charter has no site. Have their cards added, and pin it again.")
        # In natural order, which numbers their clients.
        wanted = natural_categories(np.arange(len(names)), names).categories.tolist()
        if self._recalled.keys() != set(wanted):
            self._recalled = {}
        for site in wanted:
            # A site that is lost for good may have been removed since the run began.
            if site not in known and not self._recalled:
                raise InputError(f"runtime.sites: there is no {site}. {suggest(site, known)}")
        if (self.min_nodes or 1) > len(wanted):
            raise InputError(f"runtime.min_nodes is more than the {len(wanted)} sites. Lower it.")
        if self.secure:
            check_secure_sites(wanted, known, self.min_nodes)
        online = self._wait_for(link, set(wanted) & set(known), check)
        sites = self._taking_part(wanted, online)
        quorum = self.min_nodes or len(sites)
        return SiteGrid(link, sites, self.deadline, quorum, config.strategy, self._recalled)

    def _wait_for(self, link: Link, sites: set[str], check: Callable[[], None]) -> set[str]:
        """Those that are online in time."""
        began, told = time.monotonic(), False
        while True:
            with reaching():
                absent = sites - link.online().keys()
            if not absent or time.monotonic() > began + self.wait:
                return sites - absent
            if self.cluster is not None and not told:
                console.say(f"Waiting up to {self.wait:g} s for {listed(sorted(absent))}")
            told = True
            check()
            time.sleep(0.2)

    def _taking_part(self, wanted: list[str], online: set[str]) -> list[str]:
        absent = [site for site in wanted if site not in online]
        quorate = len(online) >= (self.min_nodes or len(wanted))
        if not absent or (quorate and self._recalled):  # the absent keep their places
            return wanted
        if quorate and not (self.sites or self._resuming):
            console.warn(f"These sites did not connect, and take no part: {listed(absent)}.")
            return [site for site in wanted if site in online]
        if not self._resuming:
            advice = "A new run can do without them by runtime.sites or runtime.min_nodes."
        elif not self._recalled:
            advice = (
                "This run needs all its sites to resume, as it has no record of their set-up. "
                "It was stored by an earlier release, or stopped before round 1."
            )
        elif online:
            advice = f"Or resume without them, with runtime.min_nodes={len(online)}."
        else:
            advice = "A resume needs at least one site."
        raise RunError(
            f"These sites did not connect in {self.wait:g} s: {listed(absent)}. Start their "
            f"nodes. {advice}"
        )


def _refuse_partitions(config: Config) -> None:
    if not isinstance(config.partition, Natural) or config.data.split == "clients":
        raise InputError(
            "On a cluster, use partition=natural, and split rows, not clients. "
            "`fedsim compare data.split=each_client` leaves out each client in turn."
        )
    if isinstance(config.partition, Auto) and config.partition.has_settings:
        raise InputError("On a cluster, the sites have the clients. Drop the partition's keys.")
