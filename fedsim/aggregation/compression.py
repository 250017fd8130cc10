"""Short forms of an update. Each is nearer to it than zero is, as error feedback needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, StrictBool

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Share


@dataclass(kw_only=True)
class Compression(ABC):
    """All arrays have a row for each client."""

    feedback: StrictBool

    @abstractmethod
    def pack(self, updates: np.ndarray) -> Arrays:
        """What is sent."""

    @abstractmethod
    def unpack(self, packed: Arrays, size: int) -> np.ndarray: ...


def no_compression() -> None:
    return None


@dataclass(kw_only=True)
class TopK(Compression):
    """The numbers of the largest size, with their places (Stich et al. 2018)."""

    share: Share

    def pack(self, updates: np.ndarray) -> Arrays:
        size = updates.shape[1]
        kept = max(1, round(self.share * size))
        places = np.argpartition(np.abs(updates), size - kept, axis=1)[:, size - kept :]
        return {
            "values": np.take_along_axis(updates, places, axis=1),
            "places": places.astype(np.min_scalar_type(size - 1)),
        }

    def unpack(self, packed: Arrays, size: int) -> np.ndarray:
        updates = np.zeros((len(packed["values"]), size), np.float32)
        np.put_along_axis(updates, packed["places"], packed["values"], axis=1)
        return updates


@dataclass(kw_only=True)
class Quantise(Compression):
    """Each number's bin, out of equal ones between ± the largest, and one least-squares scale.

    With one bit, that is the sign times the mean size (Karimireddy et al. 2019).
    """

    bits: Annotated[int, Field(ge=1, le=16, strict=True)]

    def pack(self, updates: np.ndarray) -> Arrays:
        half, largest = 2 ** (self.bits - 1), np.abs(updates).max(axis=1, keepdims=True)
        bins = np.floor(updates / np.where(largest > 0, largest, 1) * half).clip(max=half - 1)
        middles = bins.astype(np.float64) + 0.5
        scale = np.vecdot(middles, updates) / np.vecdot(middles, middles)
        codes = (bins + half).astype(np.uint16)
        planes = [np.packbits(codes & (1 << bit), axis=1) for bit in range(self.bits)]
        return {"planes": np.stack(planes, axis=1), "scale": scale.astype(np.float32)}

    def unpack(self, packed: Arrays, size: int) -> np.ndarray:
        codes = np.zeros((len(packed["scale"]), size), np.uint16)
        for bit in range(self.bits):
            plane = np.unpackbits(packed["planes"][:, bit], axis=1, count=size)
            codes |= plane.astype(np.uint16) << bit
        return (codes - np.float32(2 ** (self.bits - 1) - 0.5)) * packed["scale"][:, None]
