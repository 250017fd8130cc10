"""The E-step of private EM. Each phase gives one term for each client, with a norm of at most 1.

In a round, each part of the term is bounded for each component, and then weighted by the client's
posterior. Posteriors add up to 1, so more components need no more noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fedsim.data.rows import padded
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.families import FamilyName, Response
from fedsim.stats.mixture import MOST_SQUARE, OCTAVES, SQUARE_BOUND, gradient_bound, gram_bound
from fedsim.stats.moments import packed

from .fedem import keep_own_results


@dataclass(kw_only=True)
class PrivateEmClient(Client):
    family: FamilyName = "auto"

    largest_first = False
    declaration = Declaration(
        sends_moments=True,
        phases=dict.fromkeys(("magnitudes", "pooled", "train", "members"), "terms"),
    )

    def magnitudes(self, request: Request, cohort: Cohort) -> Reply:
        """Which powers of two are nearest to the root mean squares of its inputs and its target."""
        x, y = self._rows(cohort)
        inputs = np.square(x[:, :-1]).sum(axis=1) / max(1, x.shape[1] - 1)
        squares = _means(np.column_stack([inputs, y**2]), cohort)
        with np.errstate(divide="ignore"):
            octaves = np.rint(np.log2(squares) / 2)
        bins = octaves[..., None] == np.arange(-OCTAVES, OCTAVES + 1)
        return Reply(terms={"bins": bins / np.sqrt(2)})

    def pooled(self, request: Request, cohort: Cohort) -> Reply:
        """The second moments of its inputs and residuals, in the request's basis."""
        z = np.column_stack(self._rows(cohort)) @ request["basis"]
        bound = gram_bound(cohort.sizes, z.shape[1])
        return Reply(terms={"gram": _within(_grams(z, cohort), bound)})

    def train(self, request: Request, cohort: Cohort) -> Reply:
        x, y = self._rows(cohort)
        residuals, squares, posterior = _e_step(request, x, y, cohort)
        x, sizes = x @ request["basis"], cohort.sizes
        gradients = np.stack([_means(x * r[:, None], cohort) for r in residuals.T], axis=1)
        bound = gradient_bound(sizes, x.shape[1], request["distance"])
        bound = np.maximum(bound, request["usual_bound"] / 2)
        spread = np.minimum(squares, MOST_SQUARE) - _expected_square(sizes)[:, None]
        parts = [
            np.ones_like(bound)[..., None],
            (request["usual_bound"] / bound - 1)[..., None],  # its gradient's weight, less 1
            spread[..., None] / SQUARE_BOUND,
            _within(gradients, bound),
        ]
        if request["shares"][-1]:
            grams = _within(_grams(x, cohort), np.full(len(cohort), request.options["gram_bound"]))
            parts.append(np.broadcast_to(grams[:, None], (*bound.shape, grams.shape[1])))
        scaled = [part * share**0.5 for part, share in zip(parts, request["shares"], strict=False)]
        return Reply(terms={"sums": np.concatenate(scaled, axis=2) * posterior[..., None]})

    def members(self, request: Request, cohort: Cohort) -> Reply:
        groups = self._posterior(request, cohort).argmax(axis=1)
        return Reply(terms={"counts": np.eye(len(request["weights"]))[groups]})

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        # Here, as a phase sees only a chunk of the clients.
        if request.phase == "members" and self.site.keep is not None and len(cohort):
            posterior = self._posterior(request, cohort)
            keep_own_results(self.site, self.site.schema, cohort, posterior, request["theta"])
        return super().answer(request, cohort)

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        return self._posterior(request, cohort) @ request["theta"]

    def export(self, request: Request, cohort: Cohort) -> Reply:
        """Nothing, as a client's own model would give its group away."""
        return Reply()

    def numbers_per_client(self, request: Request) -> int:
        components = len(request["weights"]) if "weights" in request.arrays else 1
        width, rows = self.site.schema.inputs + 2, int(self.site.train.sizes.mean()) + 1
        has_grams = request.phase == "pooled" or np.any(request.arrays.get("shares", [0])[-1])
        each = width**2 if has_grams else width
        return 4 * (components * each + rows * (width + components) + 4 * OCTAVES)

    def _posterior(self, request: Request, cohort: Cohort) -> np.ndarray:
        return _e_step(request, *self._rows(cohort), cohort)[2]

    def _rows(self, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """The inputs with a last column of ones, and the target less any offset."""
        rows = self.site.train.of(cohort.index)
        x = np.column_stack([rows.x.reshape(len(rows.y), -1), np.ones(len(rows.y))])
        return x, rows.y.astype(np.float64) - Response(self.site.schema).offset(rows)


def _e_step(
    request: Request, x: np.ndarray, y: np.ndarray, cohort: Cohort
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each component: the residuals in units of σ, their mean squares, and the posteriors."""
    variance = request["variance"]
    residuals = (y[:, None] - x @ request["theta"].T) / np.sqrt(variance)
    squares = _means(residuals**2, cohort)
    scores = np.log(request["weights"]) - cohort.sizes[:, None] * (squares + np.log(variance)) / 2
    return residuals, squares, special.softmax(scores, axis=1)


def _means(values: np.ndarray, cohort: Cohort) -> np.ndarray:
    return np.add.reduceat(values, np.cumsum(cohort.sizes) - cohort.sizes) / cohort.sizes[:, None]


def _grams(z: np.ndarray, cohort: Cohort) -> np.ndarray:
    sizes, width = cohort.sizes, z.shape[1]
    grams = np.zeros((len(sizes), width * (width + 1) // 2))
    for clients, index, real in padded(np.cumsum(sizes) - sizes, sizes, width * width):
        own = z[index] * real[..., None]
        grams[clients] = packed(own.mT @ own)
    return grams / sizes[:, None]


def _within(vectors: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Clipped to the bound, and in units of it."""
    return vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), bound)[..., None]


def _expected_square(sizes: np.ndarray) -> np.ndarray:
    """E min(χ²_n / n, cap). Without it, the cap would shrink σ where clients have few rows."""
    half, cap = sizes / 2, MOST_SQUARE
    return special.gammainc(half + 1, cap * half) + cap * special.gammaincc(half, cap * half)
