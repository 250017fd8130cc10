"""The client half of Q-aggregation (arXiv 2603.02233): kernel mean embeddings and penalty terms.

All clients share a feature map φ. Client k sends ν_k, the mean of φ over its rows, and tr Σ_k, the
trace of their sample covariance. A target t then gets every ν_k, and returns Δ_kᵀ Σ_t Δ_k for
Δ_k = ν_k − ν_t. For classes φ is φ(x) ⊗ onehot(y), which is kept as one block for each class.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base import randomness
from fedsim.base.settings import Count
from fedsim.data.rows import Rows, spans
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.moments import pack, quadratic_form

from .weighted import PersonalClient

# φ for each row, the block that it goes in, and the number of blocks.
Features = tuple[np.ndarray, np.ndarray, int]

MOST_KEPT = 2**23  # features of a node's rows, for one bandwidth


@dataclass(kw_only=True)
class QaggClient(PersonalClient):
    D: Count
    kernel: Literal["gaussian", "quadratic"]
    embed: Literal["xy", "x"]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._features: dict[bytes, Features] = {}

    def embedding(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.fold(request).kept.of(cohort.index)
        phi, blocks, count = self._kept_features(request, cohort, rows)
        if count == 1:
            means = np.array([own.sum(axis=0) for own in np.split(phi, rows.offsets[1:-1])])
        else:
            means = np.zeros((len(cohort) * count, phi.shape[1]))
            np.add.at(means, rows.owners * count + blocks, phi)
        means = means.reshape(len(cohort), -1) / rows.sizes[:, None]
        squares = np.vecdot(phi, phi)
        scatter = np.bincount(rows.owners, squares) - rows.sizes * np.vecdot(means, means)
        return Reply(
            rows={
                "embedding": means,
                "trace": np.maximum(scatter, 0) / np.maximum(rows.sizes - 1, 1),
                "reach": np.sqrt(np.maximum.reduceat(squares, rows.offsets[:-1])),
                "rows": rows.sizes,
            }
        )

    def penalties(self, request: Request, cohort: Cohort) -> Reply:
        """Δ_kᵀ Σ_t Δ_k is the sample variance of φ·Δ_k over the target's rows."""
        rows = self.fold(request).kept.of(cohort.index)
        phi, blocks, count = self._kept_features(request, cohort, rows)
        embeddings = request["embeddings"].reshape(-1, count, phi.shape[1])
        products = np.empty((len(phi), len(embeddings)))
        for block in np.unique(blocks):
            chosen = blocks == block if count > 1 else slice(None)
            products[chosen] = phi[chosen] @ embeddings[:, block].T
        products -= products[np.arange(len(phi)), cohort.ids[rows.owners]][:, None]
        firsts, sizes = rows.offsets[:-1], rows.sizes[:, None]
        products -= (np.add.reduceat(products, firsts) / sizes)[rows.owners]
        return Reply(
            rows={"variances": np.add.reduceat(products**2, firsts) / np.maximum(sizes - 1, 1)}
        )

    def features(self, request: Request, rows: Rows) -> Features:
        z = (self._values(rows) - request["center"]) / request["scale"]
        if self.kernel == "quadratic":  # exactly: φ(z)·φ(z′) = (z·z′ + 1)²
            z = np.column_stack([z, np.ones(len(z))])
            phi = quadratic_form(z) / np.sqrt(pack(2 - np.eye(z.shape[1])))
        else:
            rng = randomness.generator(self.site.seed, "fourier features")
            w, b = rng.standard_normal((z.shape[1], self.D)), rng.uniform(0, 2 * np.pi, self.D)
            phi = np.sqrt(2 / self.D) * np.cos(z @ w + b)
        classes = self.site.schema.classes
        if classes is not None and self.embed == "xy":
            return phi, rows.y, len(classes)
        return phi, np.zeros(len(phi), np.int64), 1

    def spread(self, request: Request, cohort: Cohort) -> Reply:
        values = self._values(self.site.train.of(cohort.index))
        return Reply(sums={"sum": values.sum(axis=0), "squares": np.square(values).sum(axis=0)})

    def numbers_per_client(self, request: Request) -> int:
        if request.phase not in ("embedding", "penalties", "spread"):
            return super().numbers_per_client(request)
        inputs = self.site.schema.inputs + 2
        width = inputs + (self.D if self.kernel == "gaussian" else inputs**2)
        width += len(request.arrays.get("embeddings", ()))
        return width * max(1, int(self.site.train.sizes.mean()))

    def _kept_features(self, request: Request, cohort: Cohort, rows: Rows) -> Features:
        """Every fold asks twice for much the same cosines, so they are kept if they are few."""
        train, fold = self.site.train, self.fold(request)
        if self.kernel != "gaussian" or len(train.y) * self.D > MOST_KEPT:
            return self.features(request, rows)
        key = request["center"].tobytes() + request["scale"].tobytes()
        if key not in self._features:
            latest = dict([*self._features.items()][-1:])  # the folds alternate two bandwidths
            self._features = latest | {key: self.features(request, train)}
        phi, blocks, count = self._features[key]
        chosen = np.flatnonzero(~fold.is_held)[spans(fold.kept.offsets[cohort.index], rows.sizes)]
        return phi[chosen], blocks[chosen], count

    def _values(self, rows: Rows) -> np.ndarray:
        x = rows.x.reshape(len(rows.y), self.site.schema.inputs).astype(np.float64)
        with_target = self.embed == "xy" and self.site.schema.classes is None
        return np.column_stack([x, rows.y]) if with_target else x
