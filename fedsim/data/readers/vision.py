"""torchvision's image sets."""

import struct
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedsim.base.errors import InputError
from fedsim.base.settings import Name
from fedsim.data.readers import arrays
from fedsim.data.readers.npz import PARTS, check_keys, new_source, open_new, read_client_file
from fedsim.data.source import DataSettings, Source

# torchvision asserts on a damaged file, and reports an absent one as a RuntimeError.
FAILURES = (RuntimeError, OSError, EOFError, AssertionError, ValueError, struct.error)


@dataclass(kw_only=True)
class ImageSet(DataSettings):
    """The keys are explained in conf/data/mnist.yaml."""

    path: Path
    download: bool
    client_file: Path | None
    keys: dict[str, Name | None]

    is_published = True
    option: ClassVar[str]
    torchvision_name: ClassVar[str]
    image_shape: ClassVar[tuple[int, ...]]
    # Public constants, so that normalising tells nothing about any client's data.
    mean: ClassVar[tuple[float, ...]]
    deviation: ClassVar[tuple[float, ...]]

    def __post_init__(self) -> None:
        check_keys(self.keys, ["client"])
        arrays.refuse_time_split(self)

    def load(self) -> Source:
        parts = [self._open(train=part == "train") for part in PARTS]
        pixels = np.concatenate([np.asarray(part.data) for part in parts])
        labels = np.concatenate([np.asarray(part.targets) for part in parts])
        sizes = {name: len(part.data) for name, part in zip(PARTS, parts, strict=True)}
        client = read_client_file(self.client_file, self.keys, sizes) if self.client_file else None
        return Source(
            x=self._normalise(arrays.as_inputs(pixels, self.option)),
            y=arrays.as_labels(labels, "classification", self.option)[0],
            client=client,
            is_test=arrays.mark_test(list(sizes.values())),
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        archive = open_new(path, self.keys)
        pixels, name, part = archive.new_inputs()
        if pixels.dtype.kind in "iu" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 255:
            pixels = pixels.astype(np.uint8)
        x = arrays.as_inputs(pixels, name)
        if x.shape[1:] == (np.prod(self.image_shape),):
            x = x.reshape(len(x), *self.image_shape)
        if x.shape[1:] != self.image_shape or x.min() < 0 or x.max() > 1:
            raise InputError(
                f"{name} has shape {pixels.shape} and values from {pixels.min()} to "
                f"{pixels.max()}. Give images of shape {self.image_shape}, as whole "
                "numbers from 0 to 255 or floats from 0 to 1."
            )
        return new_source(archive, self._normalise(x), part, "classification")

    def _open(self, train: bool) -> Any:
        from torchvision import datasets  # slow to import, and only these sets need it

        try:
            dataset = getattr(datasets, self.torchvision_name)
            # Its progress would otherwise mix with the results.
            with redirect_stdout(sys.stderr):
                return dataset(str(self.path), train=train, download=self.download)
        except FAILURES as error:
            if self.download:
                raise InputError(
                    f"{self.torchvision_name} couldn't be downloaded to {self.path}: {error}. "
                    "Check the network, or set data.path to a folder that has it."
                ) from None
            raise InputError(
                f"{self.torchvision_name} is not in {self.path}, or is damaged. Set data.path to "
                "a folder that has it, or add data.download=true to fetch it."
            ) from None

    def _normalise(self, x: np.ndarray) -> np.ndarray:
        x -= np.array(self.mean, dtype=np.float32)[:, None, None]
        x /= np.array(self.deviation, dtype=np.float32)[:, None, None]
        return x


@dataclass(kw_only=True)
class Mnist(ImageSet):
    option = "mnist"
    torchvision_name = "MNIST"
    image_shape = (1, 28, 28)
    mean = (0.1307,)
    deviation = (0.3081,)


@dataclass(kw_only=True)
class FashionMnist(ImageSet):
    option = "fashion_mnist"
    torchvision_name = "FashionMNIST"
    image_shape = (1, 28, 28)
    mean = (0.2860,)
    deviation = (0.3530,)


@dataclass(kw_only=True)
class Cifar10(ImageSet):
    option = "cifar10"
    torchvision_name = "CIFAR10"
    image_shape = (3, 32, 32)
    mean = (0.4914, 0.4822, 0.4465)
    deviation = (0.2470, 0.2435, 0.2616)
