"""Adding a plan's noise to clipped sums, once for each release."""

import hmac
import math
import secrets
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedsim.base import files, randomness
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError
from fedsim.base.randomness import Keyed
from fedsim.privacy.plan import Plan, UpdateNoise

# -- Streams of correlated noise, and the randomness behind them.

KEY_FILE, KEY_BYTES = "key", 32


def secret_randomness(plan: Plan, seed: int, secrets_folder: Path, fresh: bool) -> Keyed:
    """From the seed, or from AES under a key that the operating system made for this run."""
    if not plan.protects:
        return partial(randomness.generator, seed)
    from randomgen import AESCounter

    path = secrets_folder / KEY_FILE
    if fresh and not path.exists():
        secrets_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_secret(path, _with_checksum(secrets.token_bytes(KEY_BYTES)))
    stored = path.read_bytes() if path.is_file() else b""
    key = stored[:KEY_BYTES]
    # Earlier releases stored the key alone.
    if len(key) < KEY_BYTES or stored not in (key, _with_checksum(key)) or bytes(8) in key:
        raise InputError(
            f"The run's secret key, {path}, is missing or damaged, so it can't go on. A key is "
            "deleted when its run has finished."
        )

    def generator(purpose: str, *keys: int) -> np.random.Generator:
        derived = hmac.digest(key, "/".join(map(str, (purpose, *keys))).encode(), "sha256")
        return np.random.Generator(AESCounter(key=int.from_bytes(derived[:16])))

    return generator


def _with_checksum(key: bytes) -> bytes:
    return key + zlib.crc32(key).to_bytes(4)


class NoiseStream:
    """clip · multiplier · Σ_j q_j z_(t−j), for steps t from 0, holding bands − 1 vectors.

    Each z is keyed by its step, so a stream can be rebuilt after a resume and needs no storing.
    """

    def __init__(self, noise: UpdateNoise, size: int, keyed: Keyed, owner: int) -> None:
        self._noise, self._size, self._keyed, self._owner = noise, size, keyed, owner
        self._band = np.array(noise.band)
        # Step t is in row t mod len. A BLT has a row for each buffer.
        self._past = np.zeros((len(noise.buffers) or len(self._band) - 1, size))
        self._next = 0

    def at(self, step: int) -> np.ndarray:
        if step < self._next:
            self._past[:], self._next = 0, 0
        if not (self._noise.recursive or self._noise.buffers) or not len(self._past):
            self._next = max(self._next, step - len(self._past))
        while self._next < step:
            self._advance(wanted=False)
        return self._noise.clip * self._noise.noise_multiplier * self._advance(wanted=True)

    def _advance(self, wanted: bool) -> np.ndarray:
        step, depth, recursive = self._next, len(self._past), self._noise.recursive
        noise = z = self._keyed("noise", self._owner, step).standard_normal(self._size)
        self._next += 1
        if self._noise.buffers:
            return self._through_buffers(z)
        if depth and (wanted or recursive):
            ages = (step - 1 - np.arange(depth)) % depth + 1
            # Not BLAS, whose threads would go on spinning while torch wants the cores.
            echo = np.einsum("j,jp->p", self._band[ages], self._past)
            noise = z - echo if recursive else z + echo
        if depth:
            self._past[step % depth] = noise if recursive else z
        return noise

    def _through_buffers(self, noise: np.ndarray) -> np.ndarray:
        """Each stage is the filter (1 − θz) / (1 − φz)."""
        for buffer, (theta, phi) in zip(self._past, self._noise.buffers, strict=True):
            echo = (phi - theta) * buffer
            buffer *= phi
            buffer += noise
            noise = noise + echo
        return noise


# -- What has been spent, and what has been released.


class Spend:
    """Each unit's participations so far. Asking counts, whether or not a reply arrives."""

    def __init__(self, plan: Plan, clients: int, limited: bool = True) -> None:
        """Not `limited` are sites whose rows are the units: they answer once in every round."""
        schedule = plan.schedule
        self._name = plan.guarantee.unit if limited else "site"
        self._most, self._gap = (
            (schedule.participations, schedule.separation) if limited else (schedule.rounds, 1)
        )
        self._rounds = schedule.rounds
        self.counts = np.zeros(clients, np.int64)
        self.last = np.full(clients, -self._gap)

    @classmethod
    def of_clients(cls, plan: Plan, clients: int) -> Self:
        return cls(plan, clients, limited=plan.guarantee.unit == "client")

    def charge(self, clients: np.ndarray, round_: int) -> None:
        if not 1 <= round_ <= self._rounds:
            problem = f"round {round_} is outside its {self._rounds} rounds"
        elif np.any(clients[1:] <= clients[:-1]):
            problem = "a cohort must name each member once, in order"
        elif np.any(self.counts[clients] >= self._most):
            problem = f"one {self._name} would take part more than {self._most} times"
        elif np.any(round_ - self.last[clients] < self._gap):
            problem = f"one {self._name} would return within {self._gap} rounds"
        else:
            self.counts[clients] += 1
            self.last[clients] = round_
            return
        raise RunError(f"The privacy plan refuses round {round_}: {problem}.")

    def snapshot(self) -> Arrays:
        return {"spend.counts": self.counts, "spend.last": self.last}

    def restore(self, snapshot: Arrays) -> None:
        self.counts, self.last = snapshot["spend.counts"].copy(), snapshot["spend.last"].copy()


class Releases:
    """Noisy sums, each put on disk before it is used, so that no step ever has two values."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._stored = sorted(int(path.stem) for path in folder.glob("*.safetensors"))

    def once(self, number: int, clients: np.ndarray, make: Callable[[], np.ndarray]) -> np.ndarray:
        if self._stored and number <= self._stored[-1]:
            stored = files.read_arrays(self._path(number))[0] if number in self._stored else None
            if stored is None or not np.array_equal(stored["clients"], clients):
                raise RunError(
                    f"Sum {number} was released before, and can't be given again in the same "
                    "form. A second value would break the privacy guarantee, so the run ends here."
                )
            return stored["value"]
        value = make()
        files.write_arrays(self._path(number), {"clients": clients, "value": value}, {})
        self._stored.append(number)
        return value

    def forget(self, up_to: int) -> None:
        """Free what no resume can ask for. The latest stays, to mark how far releases have come."""
        while len(self._stored) > 1 and self._stored[0] <= up_to:
            self._path(self._stored.pop(0)).unlink()

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08}.safetensors"


# -- The mechanism.

# As the owner of noise. A client's number is its own, and a site has its first client's.
SERVER = -1


class Mechanism:
    """Noise and stored releases are keyed by the statistic and the number of the release."""

    def __init__(
        self, plan: Plan, seed: int, secrets_folder: Path, fresh: bool, shares: int = 1
    ) -> None:
        """A node that simulates several sites draws the sum of their `shares` at once."""
        self.plan, self._secrets_folder, self.shares = plan, secrets_folder, shares
        guarantee = plan.guarantee
        self._scale = math.sqrt(shares / guarantee.honest_sites) if guarantee.distributed else 1.0
        self.secret = secret_randomness(plan, seed, secrets_folder, fresh)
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
            self._stored[folder] = Releases(self._secrets_folder / folder)
        return self._stored[folder]
