"""Streams of correlated noise, and the randomness behind them."""

import hmac
import secrets
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from fedsim.base import files, randomness
from fedsim.base.errors import InputError
from fedsim.base.randomness import Keyed
from fedsim.privacy.plan import Plan, UpdateNoise

KEY_BYTES = 32


def secret_randomness(plan: Plan, seed: int, vault: Path, fresh: bool) -> Keyed:
    """From the seed, or from AES under a key that the operating system made for this run."""
    if not plan.protects:
        return partial(randomness.generator, seed)
    from randomgen import AESCounter

    path = vault / "key"
    if fresh and not path.exists():
        vault.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(path) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_bytes(_with_checksum(secrets.token_bytes(KEY_BYTES)))
    stored = path.read_bytes() if path.is_file() else b""
    key = stored[:KEY_BYTES]
    # Earlier releases stored the key alone.
    if len(key) < KEY_BYTES or stored not in (key, _with_checksum(key)) or bytes(8) in key:
        raise InputError(f"The run's secret key, {path}, is missing or damaged. It can't go on.")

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
