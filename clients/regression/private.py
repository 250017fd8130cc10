"""The client half of private regression: each row's terms, scaled to a norm of at most 1.

A gradient is never clipped, which would bias the fit. A row far from the others gets less weight
instead. That doesn't depend on its target, so the gradient's mean is zero at the true coefficients.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.moments import packed_squares


@dataclass(kw_only=True)
class PrivateGlmClient(Client):
    unit = "example"
    largest_first = False
    # A value is clamped before any product is made of it.
    declaration = Declaration(
        reads_cells=True,
        sends_moments=True,
        phases=dict.fromkeys(("products", "residuals", "whiten", "step", "last_step"), "terms"),
    )

    def products(self, request: Request, rows: Cohort) -> Reply:
        """For a first linear fit."""
        both = np.column_stack(self._rows(request, rows))
        return Reply(terms={"squares": packed_squares(both / np.sqrt(both.shape[1]))})

    def residuals(self, request: Request, rows: Cohort) -> Reply:
        """The linear gradient and curvature. A residual is at most 1 + |fit|."""
        z, y = self._rows(request, rows)
        u = z @ request["basis"]
        fit = u @ request["point"]
        u /= request["radius"]
        norms = np.sqrt(np.vecdot(u, u))
        longest = norms * (1 + np.abs(fit)) / request["residual"]
        weights = 1 / np.maximum(1, np.maximum(norms**2, longest))
        gradient = u * (weights * (y - fit) / request["residual"])[:, None]
        roots = u * np.sqrt(weights)[:, None]
        return Reply(terms={"gradient": gradient, "curvature": packed_squares(roots)})

    def whiten(self, request: Request, rows: Cohort) -> Reply:
        u = self._rows(request, rows)[0] @ request["basis"]
        return Reply(terms={"squares": packed_squares(u / request["radius"])})

    def step(self, request: Request, rows: Cohort) -> Reply:
        """The logistic gradient and curvature."""
        z, y = self._rows(request, rows)
        u = z @ request["basis"]
        chance = special.expit(u @ request["point"])
        u /= request["radius"]
        weights = 1 / np.maximum(1, np.vecdot(u, u))
        gradient = u * (weights * (y - chance))[:, None]
        roots = u * np.sqrt(4 * weights * chance * (1 - chance))[:, None]
        return Reply(terms={"gradient": gradient, "curvature": packed_squares(roots)})

    def last_step(self, request: Request, rows: Cohort) -> Reply:
        """A phase of its own, as it has a larger share of the budget."""
        return self.step(request, rows)

    def numbers_per_client(self, request: Request) -> int:
        return (self.site.schema.inputs + 4) ** 2

    def _rows(self, request: Request, rows: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """The terms and the target, in [−1, 1]. A row with a missing cell is all zeros."""
        site, complete = self.site, np.ones(len(rows), bool)
        if site.schema.columns:
            x, complete = self._clamped(request, rows)
        else:
            x = site.train.x[rows.starts].reshape(len(rows), -1)
        z = np.clip((x - request["middle"][:-1]) / request["half"][:-1], -1, 1)
        if site.schema.has_intercept:
            z = np.column_stack([z, np.ones(len(z))])
        y = np.clip(site.train.y[rows.starts], *request["target_ends"])
        y = (y - request["middle"][-1]) / request["half"][-1]
        z[~complete], y[~complete] = 0, 0
        return z, y

    def _clamped(self, request: Request, rows: Cohort) -> tuple[np.ndarray, np.ndarray]:
        schema, cells = self.site.schema, self.site.cells
        assert cells is not None
        table, complete = {}, np.ones(len(rows), bool)
        for (name, levels), ends in zip(schema.columns.items(), request["ends"], strict=True):
            values = cells.x[name].values[rows.starts]
            table[name] = values.set_categories(levels) if levels else np.clip(values, *ends)
            complete &= ~pd.isna(table[name])
        return schema.encode_features(pd.DataFrame(table)), complete
