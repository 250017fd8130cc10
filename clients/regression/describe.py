"""The client half of a cohort's description: counts by level, and sums for means and deviations."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Name
from fedsim.data.rows import spans
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.suppression import BINS, CODES, FOLLOW_UP, run_means

from .gathering import placed


@dataclass(kw_only=True)
class DescribeClient(Client):
    by: Name | None = None

    largest_first = False

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        phases: Any = dict.fromkeys(("train", "tabulate", "histograms"), "columns")
        # Once they are encoded, a missing cell looks like any other.
        return Declaration(reads_cells=True, counts=self._counts, phases=phases, by=self.by)

    def train(self, request: Request, cohort: Cohort) -> Reply:
        """For each column of numbers: its known cells, their sum, and whether any is not a code."""
        totals = []
        for name in json.loads(request.options["numbers"]):
            values = self._column(name, cohort)
            known = values[~np.isnan(values)]
            # Only a flag, as their count could be a small one.
            others = name in self.site.quantities or not np.isin(known, CODES).all()
            totals.append([len(known), known.sum(), others])
        return Reply({"totals": np.reshape(np.array(totals, float), (-1, 3))})

    def tabulate(self, request: Request, cohort: Cohort) -> Reply:
        """For each column: its counts by level with the rest last, and Σ(x − c), Σ(x − c)².

        Missing numbers are counted apart, as min_cell lets a site tell how many they are.
        """
        (owners, count), sums = self._owners(request, cohort), {}
        for number, (name, levels, center) in enumerate(json.loads(request.options["columns"])):
            values = self._column(name, cohort)
            missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
            places, width = (
                np.zeros(len(values), np.int64),
                2 if levels is None else len(levels) + 1,
            )
            if levels is not None and name not in self.site.quantities:
                places = pd.Index(levels).get_indexer(values)
            cells = owners * width + places % width  # any other value, at −1, goes last
            counts = np.bincount(cells[~missing], minlength=count * width)
            own = {"counts": counts, "missing": np.bincount(owners[missing], minlength=count)}
            if center is not None:
                away = np.nan_to_num(values - center)
                own["moments"] = np.transpose([np.bincount(owners, away**k, count) for k in (1, 2)])
            for kind, each in own.items():
                sums[f"{kind}{number}"] = self._told(request, name, each.reshape(count, -1))
        return self._reply(request, sums)

    def histograms(self, request: Request, cohort: Cohort) -> Reply:
        """For quartiles. Under min_cell, runs of neighbouring values are counted at their mean."""
        (owners, count), sums = self._owners(request, cohort), {}
        for number, (name, low, width) in enumerate(json.loads(request.options["grids"])):
            values, counts = self._column(name, cohort), np.zeros((count, BINS), np.int64)
            for owner, own in pd.Series(values).dropna().groupby(owners[~np.isnan(values)]):
                means = run_means(own.to_numpy(), self.site.least_rows, low + width * BINS / 2)
                places = ((means - low) // width).clip(0, BINS - 1).astype(np.int64)
                counts[owner] = np.bincount(places, minlength=BINS)
            sums[f"histogram{number}"] = self._told(request, name, counts)
        return self._reply(request, sums)

    def _every_row(self, request: Request, cohort: Cohort) -> Reply:
        name = request.options["column"]
        values = self._owners(request, cohort)[0] if name == self.by else self._column(name, cohort)
        return placed(request, cohort, values)

    def _owners(self, request: Request, cohort: Cohort) -> tuple[np.ndarray, int]:
        """Each row's place in the sums, and how many places there are."""
        if request.options["apart"] == "groups" and self.by is not None:
            schema = self.site.schema
            levels = (schema.classes if self.by == schema.target else schema.columns[self.by]) or []
            places = pd.Index(levels).get_indexer(self._column(self.by, cohort))
            return places % (len(levels) + 1), len(levels) + 1
        if request.options["apart"] == "clients":
            return np.repeat(np.arange(len(cohort)), cohort.sizes), len(cohort)
        return np.zeros(cohort.sizes.sum(), np.int64), 1

    def _told(self, request: Request, name: str, sums: np.ndarray) -> np.ndarray:
        """Under masks, one site's NaN hides the whole total, and so the other sites' sums too."""
        if request.options["apart"] != "groups":
            return sums
        return sums * (np.nan if name in (self.site.undivided or ()) else 1.0)

    def _reply(self, request: Request, sums: Arrays) -> Reply:
        return Reply(rows=sums) if request.options["apart"] == "clients" else Reply(sums)

    def _counts(self, request: Request) -> dict[str, str]:
        if request.options.get("apart") == "groups" and self.by and self.site.undivided is not None:
            return {}  # the site has judged their cross tables as a whole
        columns = json.loads(request.options.get("columns", "[]"))
        return {f"counts{n}": name for n, (name, _, _) in enumerate(columns) if name != FOLLOW_UP}

    def numbers_per_client(self, request: Request) -> int:
        return self.site.schema.inputs + 8 * max(1, int(self.site.train.sizes.mean()))

    def _column(self, name: str, cohort: Cohort) -> np.ndarray:
        cells, extra = self.site.cells, self.site.train.extra
        if name == FOLLOW_UP:
            return (extra["time"] - extra.get("entry", 0))[spans(cohort.starts, cohort.sizes)]
        assert cells is not None
        column = cells.y if name == self.site.schema.target else cells.x[name].values
        return np.asarray(column[spans(cohort.starts, cohort.sizes)])
