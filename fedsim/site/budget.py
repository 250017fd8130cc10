"""A site's privacy budget, over all runs. It takes nothing on the server's word.

A run in which the site adds the noise is a Gaussian mechanism, with μ = sensitivity / noise. Such
runs compose exactly, to √Σμ², also when each is chosen in the light of the earlier ones (Dong,
Roth and Su 2022; Smith and Thakurta 2022). No amplification by sampling is counted.

Of distributed noise a site counts only its own share, unless its operator accepts that no more than
so many other sites collude with the server.
"""

import json
import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedsim.base import files
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Whole
from fedsim.privacy.plan import Guarantee, Plan
from fedsim.privacy.settings import TRAIN, UPDATE, Delta, Epsilon

LEDGER = "ledger.json"  # in a site's folder


@dataclass(frozen=True, kw_only=True)
class Budget:
    epsilon: Epsilon
    delta: Delta
    unit: Literal["client", "example"]
    colluders: Whole | None = None  # the most that the operator expects; None trusts no other site


def cost(plan: Plan) -> float:
    """An upper bound on μ, from those fields of the plan that the node's sender carries out."""
    schedule, update = plan.schedule, plan.update
    schedule = replace(
        schedule, steps=schedule.participations if plan.own_releases else schedule.rounds
    )
    if not _is_sound(replace(plan, schedule=schedule)):
        raise InputError("The run's privacy plan is not one that can be accounted for.")
    if update is not None:
        # The noise takes the first coefficient as exactly 1, however it was rounded in the plan.
        update = replace(update, band=[1.0, *update.band[1:]])
    with np.errstate(all="ignore"):
        mu = replace(plan, schedule=schedule, update=update).mu()
    if (guarantee := plan.guarantee).distributed:
        # The plan compares a client with zero, but a budget compares any two data sets of it.
        mu *= math.sqrt(guarantee.honest_sites) * (2 if guarantee.unit == "client" else 1)
    return mu if np.isfinite(mu) else np.inf


def _is_sound(plan: Plan) -> bool:
    from fedsim.privacy.factorisations import MOST_STEPS

    schedule, statistics = plan.schedule, plan.statistics
    counts = [schedule.rounds, schedule.participations, schedule.separation]
    counts += [each.releases for each in statistics]
    noises = [(each.bound, each.noise_multiplier) for each in statistics]
    names = [(each.phase, each.name) for each in statistics]
    if not all(type(count) is int and 1 <= count <= MOST_STEPS for count in counts):
        return False
    if plan.guarantee.distributed and not _shares_are_sound(plan.guarantee):
        return False
    if plan.update is not None:
        noises.append((plan.update.clip, plan.update.noise_multiplier))
        names.append((TRAIN, UPDATE))
        band = np.array(plan.update.band, float)
        fits = band.ndim == 1 and 1 <= len(band) <= schedule.steps
        if not (fits and abs(band[0] - 1) < 1e-9 and np.isfinite(band).all()):
            return False
        if not _buffers_are_sound(plan.update.buffers):
            return False
    in_range = (1e-12 <= bound <= 1e12 and 0 < multiplier < np.inf for bound, multiplier in noises)
    return all(in_range) and len(set(names)) == len(names)


def _buffers_are_sound(buffers: Any) -> bool:
    """A BLT's filters must be stable, both ways."""
    from fedsim.privacy.factorisations import MOST_BUFFERS

    if not isinstance(buffers, list | tuple) or len(buffers) > MOST_BUFFERS:
        return False
    pairs = all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in buffers)
    return pairs and all(type(rate) is float and 0 <= rate < 1 for pair in buffers for rate in pair)


def _shares_are_sound(guarantee: Guarantee) -> bool:
    sites, colluders = guarantee.sites, guarantee.colluders
    return type(sites) is type(colluders) is int and 0 <= colluders <= sites - 2 < 2**53


def _entry(plan: Plan, masked: bool, units: dict[str, int]) -> dict[str, Any]:
    """With both prices of a distributed run, as the operator may change the budget later."""
    guarantee = plan.guarantee
    mu = cost(plan) * units.get(guarantee.unit, 1)  # a group of m units has m times the μ of one
    entry: dict[str, Any] = {"unit": guarantee.unit, "mu": mu}
    if guarantee.distributed and masked:
        shared = mu / math.sqrt(guarantee.honest_sites)
        entry |= {"shared_mu": shared, "colluders": guarantee.colluders}
    return entry


class Ledger:
    """The runs that the site added noise to. Each is charged in full before its first release."""

    EMPTY = json.dumps({"format": files.FORMAT, "runs": {}})

    def __init__(
        self, path: Path, budget: Budget | None, units: dict[str, int] | None = None
    ) -> None:
        """`units` has the most rows and clients of one person, as it is people whom it protects."""
        self._path, self._budget, self._units = path, budget, units or {}
        try:
            stored = json.loads(path.read_bytes())
            files.check_format(stored, path)
            self.runs: dict[str, dict[str, Any]] = dict(stored["runs"])
            whole = all(
                min(run["mu"], self._price(run)) >= 0 and run["unit"] for run in self.runs.values()
            )
        except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            whole = False
        if not whole:
            raise InputError(
                f"{path} is missing or damaged, so what this site has spent is unknown. "
                "Restore its latest copy."
            )
        released = {file.parents[1].name for file in path.parent.glob("runs/*/releases*/*")}
        if lacking := sorted(released - self.runs.keys()):
            raise InputError(
                f"{path} lacks runs in which this site released noisy sums: {listed(lacking)}. It "
                "was replaced by an older copy. Restore its latest copy."
            )

    def spent(self, more: float = 0.0) -> float:
        """ε at the budget's δ, with another run of μ = `more`."""
        from fedsim.privacy.accounting import gaussian_epsilon

        assert self._budget is not None
        runs = self.runs.values()
        mu = np.linalg.norm([more, *map(self._price, runs)])
        by_client = self._budget.unit == "client"
        if mu > 1e4 or (any(run["unit"] == "example" for run in runs) and by_client):
            return np.inf
        return gaussian_epsilon(1 / mu, self._budget.delta) if mu else 0.0

    def check(self, run: str, plan: Plan | None, masked: bool = False) -> None:
        """`masked` says that the site's sums are masked among as many as the plan says."""
        budget = self._budget
        if budget is None:
            return
        if plan is None or plan.guarantee.trust not in ("local", "distributed"):
            raise InputError(
                "It has a privacy budget, and so must add the noise itself. "
                "Use a privacy mechanism with privacy.trust=local or distributed."
            )
        if plan.guarantee.unit == "example" and budget.unit == "client":
            raise InputError("Its budget protects whole clients, which a run on rows does not.")
        price = 0.0 if run in self.runs else self._price(_entry(plan, masked, self._units))
        total = self.spent(price)
        # The allowance is for the rounding of two bisections, when one run takes the whole budget.
        if not total <= budget.epsilon * (1 + 1e-9):
            per_person = " It is charged for a whole person, who can have several rows there."
            amplified = " A site counts no amplification: use participation=cyclic."
            raise InputError(
                f"The run would take its spending from ε={self.spent():.4g} to ε={total:.4g}, past "
                f"its budget of ε={budget.epsilon:g} at δ={budget.delta:g}. Lower privacy.epsilon."
                + (per_person if self._units.get(plan.guarantee.unit, 1) > 1 else "")
                + (amplified if plan.secret_cohorts else "")
                + (self._about_shares(plan) if plan.guarantee.distributed else "")
            )

    def charge(self, run: str, plan: Plan, masked: bool = False) -> None:
        if run in self.runs:
            return
        self.check(run, plan, masked)
        when = datetime.now(UTC).isoformat(timespec="seconds")
        runs = self.runs | {run: _entry(plan, masked, self._units) | {"began": when}}
        files.write_text(self._path, json.dumps({"format": files.FORMAT, "runs": runs}, indent=2))
        self.runs = runs

    def _price(self, entry: dict[str, Any]) -> float:
        accepted = self._budget.colluders if self._budget else None
        if accepted is not None and entry.get("colluders", -1) >= accepted:
            return entry["shared_mu"]
        return entry["mu"]

    def _about_shares(self, plan: Plan) -> str:
        assert self._budget is not None
        own = " It counts only its own share of the noise"
        if (accepted := self._budget.colluders) is None:
            return f"{own}, as its budget accepts no number of `colluders`."
        if plan.guarantee.colluders < accepted:
            return f"{own}, unless privacy.colluders is {accepted} or more."
        return ""
