"""Who is in which group: how many from sums, and by name only where sites let that leave."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.method.federation import Federation
from fedsim.protocol.messages import Request

from .fedem_starts import Fits


@dataclass(frozen=True)
class Members:
    """Of one fit. A client is a member of its most likely group."""

    log_likelihood: float
    counts: np.ndarray  # of each group's clients
    rows: np.ndarray  # and of their training rows
    posterior: np.ndarray  # (clients, groups); NaN where it stays at the site
    names: pd.Index

    @classmethod
    def ask(cls, federation: Federation, fit: Fits, order: np.ndarray, final: bool) -> "Members":
        """`order` lists the components as groups. Sites write down those of the `final` fit."""
        arrays, clients = fit.mixtures() | {"order": order}, np.arange(federation.population)
        sums = federation.ask(Request("members", arrays, options={"final": final}))
        posterior = np.full((len(clients), len(order)), np.nan)
        names = federation.names[: len(clients)]
        if federation.kept_back is not None:
            clients = clients[~federation.kept_back[clients]]
        if len(clients):  # apart from the sums, which must be asked of everyone
            posterior[clients] = federation.ask(Request("posterior", arrays), clients)["posterior"]
        counts = np.rint(sums["counts"]).astype(np.int64)
        return cls(sums["log_likelihood"], counts, sums["rows"], posterior, names)

    @property
    def unknown(self) -> np.ndarray:
        return np.isnan(self.posterior[:, 0])

    @cached_property
    def groups(self) -> np.ndarray:
        """Each client's, counted from 1, or NaN."""
        return np.where(self.unknown, np.nan, self.posterior.argmax(axis=1) + 1)

    def named(self, groups: np.ndarray | int, most: int | None = None) -> list[str]:
        """The known members of these groups, which are counted from 0."""
        return self.names[np.flatnonzero(np.isin(self.groups, groups + 1))[:most]].tolist()
