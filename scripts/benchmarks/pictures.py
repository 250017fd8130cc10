"""Jobs on a folder of images that is larger than the memory that a run may take."""

import resource
import time
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import fedsim

CLASSES = 3


def write(folder: Path, count: int, side: int) -> None:
    """Smooth patches of colour, in which each class has one channel brighter."""
    rng = np.random.default_rng(0)
    for number in range(count):
        patches = rng.integers(0, 200, (7, 7, 3)) + 55 * np.eye(CLASSES)[number % CLASSES]
        (place := folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(patches.astype(np.uint8)).resize((side, side))
        image.save(place / f"{number}.jpg")


def train(folder: Path) -> tuple[float, int, float]:
    """The seconds, this process's peak in bytes, and the test accuracy."""
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    words = [
        *("data=image_folder", f"data.path={folder}", "partition=iid", "partition.clients=10"),
        *("participation=all", "rounds=1", "evaluate_every=0", "strategy.batch_size=32"),
        *("strategy.local.optimizer=adam", "strategy.lr=0.01", f"out={folder.with_name('run')}"),
    ]
    began = time.perf_counter()
    run = fedsim.run(words, model=nn.Sequential(*layers, nn.Linear(16, CLASSES)))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - began, peak, run.summary["metrics"]["test_accuracy"]
