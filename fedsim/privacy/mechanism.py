"""Adding a plan's noise to clipped sums, once for each release."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.base.errors import RunError
from fedsim.privacy.ledger import Releases
from fedsim.privacy.noise import NoiseStream, secret_randomness
from fedsim.privacy.plan import Plan

# As the owner of noise. A client's number is its own, and a site has its first client's.
SERVER = -1


class Mechanism:
    """Noise and stored releases are keyed by the statistic and the number of the release."""

    def __init__(self, plan: Plan, seed: int, vault: Path, fresh: bool, shares: int = 1) -> None:
        """A node that simulates several sites draws the sum of their `shares` at once."""
        self.plan, self._vault, self.shares = plan, vault, shares
        guarantee = plan.guarantee
        self._scale = math.sqrt(shares / guarantee.honest_sites) if guarantee.distributed else 1.0
        self.secret = secret_randomness(plan, seed, vault, fresh)
        self._streams: dict[int, NoiseStream] = {}
        self._stored: dict[str, Releases] = {}

    def update(
        self, total: np.ndarray, round_: int, clients: np.ndarray, steps: dict[int, int]
    ) -> np.ndarray:
        """A round's sum with the noise of each owner in `steps`, at that owner's step."""
        return self._once("releases", round_, clients, partial(self._noisy_update, total, steps))

    def own_updates(self, totals: list[np.ndarray], round_: int, clients: np.ndarray) -> np.ndarray:
        """A row for each client: its own sum of the round, with its own noise."""

        def make() -> np.ndarray:
            pairs = zip(totals, clients.tolist(), strict=True)
            return np.stack([self._noisy_update(total, {own: round_ - 1}) for total, own in pairs])

        return self._once("releases", round_, clients, make)

    def statistics(
        self, phase: str, sums: dict[str, Any], number: Any, clients: np.ndarray, owners: list[int]
    ) -> dict[str, np.ndarray]:
        """Those sums that are the phase's declared statistics, with the noise of each owner."""
        self.check_release(phase, number)
        released = {}
        for place, statistic in enumerate(self.plan.statistics):
            if statistic.phase == phase and statistic.name in sums:  # unless no unit took part
                make = partial(self._noisy_statistic, sums[statistic.name], place, number, owners)
                released[statistic.name] = self._once(f"releases{place}", number, clients, make)
        return released

    def check_release(self, phase: str, number: Any) -> None:
        for each in self.plan.statistics:
            if each.phase == phase and not (type(number) is int and 1 <= number <= each.releases):
                raise RunError(
                    f"The privacy plan refuses release {number} of '{each.name}' in '{phase}', "
                    f"which was declared with releases={each.releases}."
                )

    def forget(self, up_to: int) -> None:
        """The updates of rounds that no resume can repeat. A statistic's releases all stay."""
        if self.plan.protects:
            self._releases("releases").forget(up_to)

    def _noisy_update(self, total: np.ndarray, steps: dict[int, int]) -> np.ndarray:
        value, noise = np.asarray(total, np.float64), self.plan.update
        assert noise is not None
        for owner, step in steps.items():
            stream = self._streams.get(owner) or NoiseStream(noise, len(value), self.secret, owner)
            if len(noise.band) > 1:
                self._streams[owner] = stream
            value = self._scale * stream.at(step) + value  # NumPy reuses the noise's memory
        # A share has too little noise to hide how it was rounded, so only the total is narrowed.
        return value if self.plan.guarantee.distributed else value.astype(np.float32)

    def _noisy_statistic(self, total: Any, place: int, number: int, owners: list[int]) -> Any:
        value, statistic = np.array(total, np.float64), self.plan.statistics[place]
        for owner in owners:
            z = self.secret("noise of statistic", place, owner, number).standard_normal(value.shape)
            value += self._scale * statistic.bound * statistic.noise_multiplier * z
        return value

    def _once(
        self, folder: str, number: int, clients: np.ndarray, make: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return self._releases(folder).once(number, clients, make) if self.plan.protects else make()

    def _releases(self, folder: str) -> Releases:
        if folder not in self._stored:
            self._stored[folder] = Releases(self._vault / folder)
        return self._stored[folder]
