"""FedAvg on generated 28×28 images of ten classes: one local epoch, in batches of ten."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

CLASSES, PIXELS, IMAGE = 10, 784, (1, 28, 28)
HIDDEN, WIDE, LR, BATCH = 128, 4096, 0.05, 10
TOKENS, VOCABULARY, FEATURES = 20, 80, 20  # of the rows in the section `layers`
CLIP, BETA = 1.0, 0.5  # of the clipping methods


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    rows: int  # for each client
    per_round: int
    rounds: int
    clients: int = 1000
    alpha: float | None = None  # makes the sizes Dirichlet, with the same rows in all

    def cut(self, small: bool) -> "Workload":
        return replace(self, clients=20, per_round=5, rounds=3) if small else self

    def file(self, folder: Path) -> Path:
        """Written on first use."""
        path = folder / f"images-{self.clients}-{self.rows}-{self.alpha}.npz"
        if not path.exists():
            np.savez(path, **self._arrays())
        return path

    def words(self, folder: Path) -> list[str]:
        """The data, the model and the length of the run, for any strategy."""
        shape = [f"data.shape={list(IMAGE)}"] if self.model == "cnn" else []
        return [
            *("data=npz", f"data.path={self.file(folder)}", *shape),
            *("data.scale=none", f"model={self.model}", f"rounds={self.rounds}"),
        ]

    def fedavg(self, folder: Path, participation: str = "uniform") -> list[str]:
        return [
            *self.words(folder),
            *("strategy=fedavg", f"strategy.lr={LR}", f"strategy.batch_size={BATCH}"),
            "strategy.shuffle=false",  # so that a peer can take the same steps
            *(f"participation={participation}", f"participation.per_round={self.per_round}"),
        ]

    def _arrays(self) -> dict[str, np.ndarray]:
        rng, total = np.random.default_rng(0), self.clients * self.rows
        # A test row for each client, as a run with none would end by scoring all its rows.
        is_test = np.arange(total + self.clients) >= total
        y = rng.integers(CLASSES, size=len(is_test))
        x = rng.random((CLASSES, PIXELS), np.float32)[y] - 1
        x += rng.random((len(y), PIXELS), np.float32)
        sizes = np.full(self.clients, self.rows)
        if self.alpha is not None:
            shares = rng.dirichlet(np.full(self.clients, self.alpha))
            sizes = 1 + rng.multinomial(total - self.clients, shares)
        ids = np.arange(self.clients)
        return {"x": x, "y": y, "client": np.r_[ids.repeat(sizes), ids], "is_test": is_test}


W1 = Workload("W1, softmax", "linear", rows=20, per_round=100, rounds=41)
W2 = Workload("W2, MLP", "mlp", rows=50, per_round=50, rounds=21)
W3 = Workload("W3, CNN", "cnn", rows=50, per_round=50, rounds=5)
