"""Images: a folder for each class, and torchvision's benchmarks."""

import struct
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Count, Name
from fedsim.data import limits
from fedsim.data.arrays import common
from fedsim.data.arrays.npz import PARTS, check_keys, new_source, open_new, read_client_file
from fedsim.data.files import is_hidden
from fedsim.data.lazy import Laziness, is_wanted
from fedsim.data.source import Source

# -- Images in a folder for each class, as torchvision's ImageFolder finds and loads them.

DEEP_MODES = ("I", "F")  # Pillow's, of over 8 bits, which it would clip on the way to RGB


@dataclass(kw_only=True)
class ImageFolder(common.ArrayReader):
    """The keys are explained in conf/data/image_folder.yaml."""

    path: Path
    size: Annotated[Count, Field(le=4096)] | None
    client_file: Path | None
    lazy: Laziness = "auto"
    workers: common.Workers = 0

    def load(self) -> Source:
        if not self.path.is_dir():
            raise InputError(f"data.path: there is no folder {self.path}. Check the path.")
        roots, warnings = self._roots()
        parts = [_labelled_images(root, warnings) for root in roots]
        labels = np.array([label for part in parts for label in part.values()])
        y = common.as_labels(labels, "classification", self.path)[0]
        if self.whole and len(set(labels)) < 2:
            raise InputError(
                f"{self.path} has the one class {labels[0]}. Set data.path to the folder that "
                "has a folder for each class."
            )
        sizes = {name: len(part) for name, part in zip(PARTS, parts, strict=False)}
        client = read_client_file(self.client_file, {}, sizes) if self.client_file else None
        return Source(
            x=self._pixels([file for part in parts for file in part]),
            y=y,
            client=client,
            is_test=common.mark_test(list(sizes.values())),
            warnings=warnings,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        files = self.new_files(path)
        return Source(x=self._pixels(files), y=np.full(len(files), np.nan))

    def new_files(self, path: Path) -> list[Path]:
        """The images to predict: one, or all that are anywhere in a folder."""
        files = [path] if path.is_file() else _images(path)[0]
        if not files:
            raise InputError(f"There is no image in {path}. Give an image, or a folder of them.")
        return files

    def _roots(self) -> tuple[list[Path], list[str]]:
        """The folders of the training rows and of any test rows, and warnings."""
        parts, warnings = common.part_folders(self.path)
        if parts and common.folders_in(parts[0]):
            return parts, warnings
        # A class may be called train too, and then its folder holds the images themselves.
        if parts and not warnings:
            raise InputError(f"{parts[0]} has no folders. Make one for each class.")
        return [self.path], []

    def _pixels(self, files: list[Path]) -> Any:
        shape = (3, self.size, self.size) if self.size else self._image(files[0]).shape
        row_bytes = 4 * int(np.prod(shape))
        if is_wanted(self.lazy, len(files), row_bytes):
            from fedsim.data.arrays.fetching import Fetcher

            places = [str(file) for file in files].__getitem__
            return Fetcher(partial(self._item, files), places, self.workers).scan(len(files))[0]
        fix = "Leave data.lazy out, or set a smaller data.size."
        limits.check_memory("The images", len(files), row_bytes, fix)
        x = np.empty((len(files), *shape), np.float32)
        for row, file in zip(x, files, strict=True):
            if (image := self._image(file)).shape != shape:
                raise InputError(
                    f"{file} is {image.shape[2]} × {image.shape[1]} pixels, but {files[0]} is "
                    f"{shape[2]} × {shape[1]}. Resize them, as a run does with data.size=64."
                )
            row[:] = image
        return x

    def _item(self, files: list[Path], index: int) -> tuple[np.ndarray, None]:
        return self._image(files[index]), None

    def _image(self, file: Path) -> np.ndarray:
        # Here, so that checking a config doesn't import torch.
        from PIL import Image
        from torchvision.transforms import functional

        try:
            with Image.open(file) as stored:
                mode, image = stored.mode, stored.convert("RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{file} can't be read: {error}. Replace it or remove it.") from None
        if mode.startswith(DEEP_MODES):
            raise InputError(
                f"{file} has more than 8 bits a pixel, which would be lost. Convert the images, "
                "or read them in a Dataset of your own, with data=torch."
            )
        if self.size is not None:
            image = functional.center_crop(functional.resize(image, [self.size]), [self.size])
        return functional.to_tensor(image).numpy()


def _images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images at any depth in torchvision's order, and the other files."""
    from torchvision.datasets.folder import is_image_file, make_dataset

    def is_visible(file: str) -> bool:
        return not is_hidden(Path(file).relative_to(folder))

    found = make_dataset(
        folder.parent, {folder.name: 0}, is_valid_file=is_visible, allow_empty=True
    )
    images = [Path(file) for file, _ in found if is_image_file(file)]
    return images, [Path(file) for file, _ in found if not is_image_file(file)]


def _labelled_images(root: Path, warnings: list[str]) -> dict[Path, str]:
    labels: dict[Path, str] = {}
    skipped = [f for f in sorted(root.iterdir()) if f.is_file() and not is_hidden(Path(f.name))]
    for folder in common.folders_in(root):
        images, others = _images(folder)
        labels |= dict.fromkeys(images, folder.name)
        skipped += others if images else [folder]
    if not labels:
        raise InputError(
            f"{root} has no folder with images in it. Put each class's images in a folder that "
            "has the class's name."
        )
    if skipped:
        names = listed(path.relative_to(root) for path in skipped)
        warnings.append(f"In {root}, these are no class's images, and were not read: {names}.")
    return labels


# -- torchvision's image sets.

# torchvision asserts on a damaged file, and reports an absent one as a RuntimeError.
FAILURES = (RuntimeError, OSError, EOFError, AssertionError, ValueError, struct.error)


@dataclass(kw_only=True)
class ImageSet(common.ArrayReader):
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
        super().__post_init__()

    def load(self) -> Source:
        parts = [self._open(train=part == "train") for part in PARTS]
        pixels = np.concatenate([np.asarray(part.data) for part in parts])
        labels = np.concatenate([np.asarray(part.targets) for part in parts])
        sizes = {name: len(part.data) for name, part in zip(PARTS, parts, strict=True)}
        client = read_client_file(self.client_file, self.keys, sizes) if self.client_file else None
        return Source(
            x=self._normalise(common.as_inputs(pixels, self.option)),
            y=common.as_labels(labels, "classification", self.option)[0],
            client=client,
            is_test=common.mark_test(list(sizes.values())),
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        archive = open_new(path, self.keys)
        pixels, name, part = archive.new_inputs()
        if pixels.dtype.kind in "iu" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 255:
            pixels = pixels.astype(np.uint8)
        x = common.as_inputs(pixels, name)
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
