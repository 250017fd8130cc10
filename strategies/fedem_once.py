"""`exchange=once`: the server holds every client's moments, and answers the search's questions."""

from dataclasses import dataclass

import numpy as np

from fedsim.data.schema import Schema
from fedsim.method.client import COHORT_NUMBERS
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request, merge
from fedsim.stats.mixture import GaussianClients
from fedsim.stats.moments import pack, unpack

ASK = Request("own_moments")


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
