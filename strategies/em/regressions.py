"""What EM's M-step, search and report all build on: its config keys, and its regressions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.settings import Count, NonNegative, Positive, Whole
from fedsim.data.schema import Schema
from fedsim.method.client import COHORT_NUMBERS
from fedsim.method.federation import Federation
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, Request, merge
from fedsim.stats import roots
from fedsim.stats.families import FamilyName, Response
from fedsim.stats.mixture import GaussianClients
from fedsim.stats.moments import cancels, pack, rank, ranked_least_squares, unpack

from .starts import EMPTY, Fits


@dataclass(kw_only=True)
class EmSettings(Strategy):
    components: Count | Literal["auto"]
    max_components: Count
    starts: Count
    patience: Whole
    tolerance: NonNegative
    learn_weights: bool
    sigma: Positive | None
    start_radius: NonNegative | None
    family: FamilyName = "auto"
    exchange: Literal["rounds", "once"] = "rounds"
    errors: Literal["cluster", "model"] | None = None  # a stored run that lacks it has the model's

    @property
    def response(self) -> Response:
        return Response(self.federation.schema, self.family)

    @property
    def gaussian(self) -> bool:
        return self.response.family.name == "gaussian"

    @property
    def learns_noise(self) -> bool:
        return self.gaussian and self.sigma is None

    def candidates(self) -> list[int]:
        """The numbers of components to try."""
        if self.start_radius is not None:
            return [len(self.federation.truth["theta"])]
        if self.components == "auto":
            return list(range(1, min(self.max_components, self.federation.population) + 1))
        return [self.components]


# -- `exchange=once`: the server holds every client's moments, and answers the search's questions.


@dataclass(frozen=True)
class StoredMoments:
    """Stands in for the federation, in the phases `train` and `magnified`."""

    schema: Schema
    sizes: np.ndarray
    moments: np.ndarray
    roots: np.ndarray
    precision: dict[str, int]

    @classmethod
    def of(cls, federation: Federation, reply: Reply) -> "StoredMoments":
        roots = unpack(reply["root"]) * reply["norms"][:, None]
        sizes = federation.sizes["train"][reply.clients]
        moments = roots.mT @ roots
        moments[:, -2, -2] = sizes
        precision = {name: reply[name] for name in ("single_x", "single_y")}
        return cls(federation.schema, sizes, pack(moments), roots, precision)

    def ask(self, request: Request) -> Reply:
        """The clients are taken in chunks, as at a node."""
        each = 16 * request["weights"].size + request.arrays.get("basis", self.roots[0]).size
        step = max(1, COHORT_NUMBERS // each)
        chunks = (slice(first, first + step) for first in range(0, len(self.sizes), step))
        return merge(self._answer(request, chunk) for chunk in chunks)

    def _answer(self, request: Request, chunk: slice) -> Reply:
        fits = request.arrays
        clients = GaussianClients(self.sizes[chunk], self.moments[chunk], lambda: self.roots[chunk])
        posterior, log_likelihood = clients.posterior(fits)
        if request.phase == "magnified":
            return Reply({"magnified": clients.magnified(fits, posterior)} | self.precision)
        return Reply(clients.sums(fits, posterior, log_likelihood))


# -- Each component's weighted least squares.
#
# It comes from the round's sums, or where those have too few digits, from a second question.

ROUGH_VARIANCE = 1e-10  # as a share of the target's: the least that the round's sums can tell


@dataclass(frozen=True)
class Regressions:
    """An entry for each component in use, fit after fit."""

    theta: np.ndarray
    rows: np.ndarray
    rank: np.ndarray
    variance: np.ndarray  # of the residuals
    floor: np.ndarray  # a variance below this is rounding error; it keeps the likelihood finite

    @classmethod
    def solve(
        cls, federation: Federation | StoredMoments, fits: Fits, sums: np.ndarray, careful: bool
    ) -> "Regressions":
        """A small residual always gets a second look, and with `careful` so do faint directions.

        Those are common and mostly harmless: a level that none of a group's clients has is one.
        """
        moments = unpack(sums)
        gram, rows = moments[:, :-1, :-1], moments[:, -2, -2]
        theta, rss, ranks = ranked_least_squares(moments)
        empty = rows < EMPTY
        floor = np.full(len(rows), ROUGH_VARIANCE)
        variance = rss / np.maximum(rows, EMPTY)
        theta[empty] = fits.theta[fits.used][empty]
        variance[empty] = floor[empty] = fits.variance[fits.used][empty]
        doubtful = cancels(theta, variance) & (rows > ranks)
        if careful:
            doubtful |= rank(gram, roots.FAINT) < gram.shape[-1]
        doubtful &= ~empty
        if doubtful.any():
            root, errors = ask_roots(federation, fits, moments, doubtful)
            directions = roots.Directions.of(root[..., :-1], errors[:, :-1])
            theta[doubtful] = directions.solve(root[..., -1])
            v = np.column_stack([theta[doubtful], -np.ones(len(root))])
            variance[doubtful] = np.square(root @ v[..., None]).sum(axis=(1, 2)) / rows[doubtful]
            floor[doubtful] = np.square(errors * v).sum(axis=1) / rows[doubtful]
            ranks[doubtful] = directions.real.sum(axis=1)
        return cls(theta, rows, ranks, np.maximum(variance, floor), floor)


def ask_roots(
    federation: Federation | StoredMoments, fits: Fits, moments: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The roots of the wanted components' moments, and their columns' rounding errors."""
    schema, squares = federation.schema, np.einsum("kii->ki", moments[wanted])
    whitening = roots.Whitening(moments[wanted], squares)
    fit, component = np.argwhere(fits.used)[wanted].T
    asked, fit = np.unique(fit, return_inverse=True)
    which = {"fit": fit, "component": component, "basis": whitening.basis}
    reply = federation.ask(Request("magnified", fits[asked].mixtures() | which))

    rows = squares[:, -2]
    of_x = roots.rounding(schema, squares[:, :-2], rows, single=bool(reply["single_x"]))
    size_of_y = np.sqrt(
        squares[:, -1] + rows * (1 + (schema.target_center / schema.target_scale) ** 2)
    )
    of_y = (roots.SINGLE if reply["single_y"] else roots.DOUBLE) * size_of_y
    errors = np.column_stack([of_x, roots.DOUBLE * np.sqrt(rows), of_y])
    return whitening.root(reply["magnified"]), errors


def null_directions(federation: Federation, pooled: np.ndarray) -> np.ndarray:
    """As columns: the changes of θ that change no row's prediction."""
    gram = pooled[:-1, :-1]
    if rank(gram, roots.FAINT) == len(gram):
        return np.zeros((len(gram), 0))
    root, errors = ask_roots(federation, Fits.one(len(gram)), pooled[None], np.array([True]))
    directions = roots.Directions.of(root[0, :, :-1], errors[0, :-1])
    return directions.right[:, ~directions.real]
