"""Q-aggregation's weights as a heat map, with similar clients side by side."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.config import declared
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.report import drawing, reading
from fedsim.report.drawing import Chart
from fedsim.report.study import MOST_DETAILED, Study, capped

MOST_CLIENTS = 200  # along each side
CAPTION = (
    "Each row is a client's personal model, and a darker cell means that it leans more on that "
    "column's data. The diagonal is each client's weight on itself. Clients with similar weights "
    "are side by side, so a dark square is a set of clients that learn from each other. An even "
    "wash means that they learn from everyone."
)


def charts(study: Study) -> Iterator[Chart]:
    weighted = [
        each
        for each in study.experiments
        if RunFolder(each.first.folder).result("weights.csv").is_file()
        and "weights" in declared.strategy(each.first.summary["strategy"]).charts
        and each.first.summary["clients"] > 1
    ]
    left_out: list[str] = []
    for experiment in capped(weighted, MOST_DETAILED, "experiments with weights", left_out):
        chart = _chart(experiment.first, list(left_out))
        if len(study.entries) > 1:
            chart.title += f" ({experiment.label}, seed {experiment.first.config['seed']})"
        yield chart


def _chart(run: Run, notes: list[str]) -> Chart:
    weights, targets = _read(run)
    weights = weights.iloc[_by_similarity(weights.to_numpy())]
    others = weights.drop(columns=weights.index).sum().sort_values(ascending=False, kind="stable")
    sources = [*weights.index, *others.index][:MOST_CLIENTS]
    if len(sources) < weights.shape[1]:
        notes.append(
            f"Only {len(weights):,} of {targets:,} models, evenly spaced, and {len(sources):,} of "
            f"{weights.shape[1]:,} sources are shown. The run's weights.csv has them all."
        )
    values = weights[sources].to_numpy()
    # Own weights are often far the largest, and would wash out the rest.
    borrowed = values[(np.eye(len(values), len(sources)) == 0) & (values > 0)]
    top = np.quantile(borrowed, 0.98) if len(borrowed) else 1
    axes = drawing.heat_map(
        values, list(weights.index), "learns from", "client", "weight", float(top)
    )
    size = 8 if len(sources) <= 20 else 5.5
    axes.set_xticks(*drawing.names_as_ticks(sources), rotation=90, fontsize=size)
    return Chart("weights", "Who learns from whom", CAPTION, [axes], notes)


def _read(run: Run) -> tuple[pd.DataFrame, int]:
    """Some targets' weights on all the sources, and the number of targets."""
    kinds = {"target": str, "source": str, "weight": float}
    with reading.checked(path := RunFolder(run.folder).result("weights.csv")):
        pairs = pd.read_csv(path, dtype=kinds, keep_default_na=False)
    targets = np.asarray(pairs["target"].unique())
    shown = targets[drawing.evenly(len(targets), MOST_CLIENTS)]
    pairs = pairs[pairs["target"].isin(shown)]
    table = pairs.pivot(index="target", columns="source", values="weight").loc[shown].fillna(0)
    table = table.rename(index=files.from_csv_cell, columns=files.from_csv_cell)

    sizes = reading.clients(run).set_index("client")["train_rows"].iloc[: run.summary["clients"]]
    weights = table.reindex(columns=sizes.index, fill_value=0.0)
    if "" in table:  # no source stands for everyone, in proportion to their rows
        weights += np.outer(table[""], sizes / sizes.sum())
    return weights, len(targets)


def _by_similarity(weights: np.ndarray) -> np.ndarray:
    """The leaves of a clustering by Hellinger distance, which a large own weight can't swamp."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import pdist

    if len(weights) < 3:
        return np.arange(len(weights))
    return leaves_list(linkage(pdist(np.sqrt(weights.clip(0))), "average", optimal_ordering=True))
