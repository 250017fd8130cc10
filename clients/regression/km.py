"""The client half of survival curves: the log-rank test's sums, and counts over intervals."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from fedsim.data.formula.design import cell_numbers
from fedsim.data.rows import spans
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.curves import Times, intervals, log_rank_sums

from .gathering import placed, survival_columns
from .newton import by_stratum, sample_of, weight_sums


@dataclass(kw_only=True)
class KaplanMeierClient(Client):
    times: Times | None = None

    largest_first = False

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        phases: Any = {"train": "terms", "counts": "terms"}
        return Declaration(reads_cells=True, phases=phases, life_table=tuple(self.times or ()))

    def train(self, request: Request, cohort: Cohort) -> Reply:
        members = self._groups(cohort)[:, None] == np.arange(self._count)
        rows = by_stratum(replace(self.site.train.of(cohort.index), x=members * 1.0))
        return Reply(log_rank_sums(replace(sample_of(rows, rows.x, rows.y), weights=1.0)))

    def counts(self, request: Request, cohort: Cohort) -> Reply:
        rows, groups, times = self.site.train, self._groups(cohort), self.times or []
        true = intervals(times, rows.extra["time"], rows.extra.get("entry"))
        told, chosen = self.site.intervals or true, spans(cohort.starts, cohort.sizes)
        exits = np.zeros((self._count, len(times) + 1, 2), np.int64)
        entries = np.zeros((self._count, len(times) + 2), np.int64)
        np.add.at(exits, (groups, told["exit"][chosen], rows.y[chosen]), 1)
        np.add.at(entries, (groups, told["entry"][chosen]), 1)
        moved = any((told[name] != true[name])[chosen].any() for name in true)
        return Reply({"exits": exits, "entries": entries, "moved": int(moved)})

    def weights(self, request: Request, cohort: Cohort) -> Reply:
        """Only in a simulation, so it is none of the declared phases."""
        return Reply(weight_sums(self.site.train.of(cohort.index)))

    def _every_row(self, request: Request, cohort: Cohort) -> Reply:
        rows = self.site.train.of(cohort.index)
        more = [rows.extra.get(name, np.ones(len(rows.y))) for name in ("weight", "stratum")]
        return placed(request, cohort, *survival_columns(rows), *more, self._groups(cohort))

    def numbers_per_client(self, request: Request) -> int:
        return 4 * (self._count + 4) * max(1, int(self.site.train.sizes.mean()))

    def _groups(self, cohort: Cohort) -> np.ndarray:
        assert self.site.cells is not None
        table = self.site.cells.x.take(spans(cohort.starts, cohort.sizes))
        return cell_numbers(table, self.site.schema.factors).astype(np.int64)

    @property
    def _count(self) -> int:
        return prod(map(len, self.site.schema.factors.values()))
