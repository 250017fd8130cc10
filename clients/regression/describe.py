"""The client half of a cohort's description: counts by level, and sums for means and deviations."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.data.rows import spans
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.suppression import CODES


def _counts(request: Request) -> dict[str, str]:
    columns = json.loads(request.options.get("columns", "[]"))
    return {f"counts{number}": name for number, (name, _, _) in enumerate(columns)}


@dataclass(kw_only=True)
class DescribeClient(Client):
    # Once they are encoded, a missing cell looks like any other.
    declaration = Declaration(
        reads_cells=True, counts=_counts, phases={"train": "columns", "tabulate": "columns"}
    )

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
        owners, sums = np.repeat(np.arange(len(cohort)), cohort.sizes), {}
        for number, (name, levels, center) in enumerate(json.loads(request.options["columns"])):
            values = self._column(name, cohort)
            missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
            if levels is None:
                places, width = np.zeros(len(values), np.int64), 2
            else:
                places, width = pd.Index(levels).get_indexer(values), len(levels) + 1
            cells = (owners * width + places % width)[~missing]
            counts = np.bincount(cells, minlength=len(cohort) * width)
            sums[f"counts{number}"] = counts.reshape(-1, width)
            sums[f"missing{number}"] = np.bincount(owners[missing], minlength=len(cohort))[:, None]
            if center is not None:
                away = np.nan_to_num(values - center)
                moments = [np.bincount(owners, away), np.bincount(owners, away**2)]
                sums[f"moments{number}"] = np.column_stack(moments)
        return Reply(rows=sums) if request.options["by_client"] else Reply(terms=sums)

    def numbers_per_client(self, request: Request) -> int:
        return self.site.schema.inputs + 8 * max(1, int(self.site.train.sizes.mean()))

    def _column(self, name: str, cohort: Cohort) -> np.ndarray:
        cells = self.site.cells
        assert cells is not None
        column = cells.y if name == self.site.schema.target else cells.x[name].values
        return np.asarray(column[spans(cohort.starts, cohort.sizes)])
