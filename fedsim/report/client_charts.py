"""Charts of which clients are alike: EM's groups, and Q-aggregation's weights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.base.errors import listed
from fedsim.config.migrations import with_sizes
from fedsim.config.options import about_strategy
from fedsim.data.schema import Schema
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.report import drawing
from fedsim.report.drawing import Chart
from fedsim.report.runs import MOST_DETAILED, MOST_SERIES, RunSet, capped, read_clients, reading

# -- What federated EM found: the groups' regressions, their members, and BIC by their number.

MOST_TERMS = 4  # that get a panel
MOST_LISTED_TERMS = 40
MOST_MEMBERS = 400
REACH = 1.5  # of a line, in standard deviations each way
SURE = 0.9
UNCONVERGED = "EM had not converged, so these groups are where it stopped, and no fit."
LINKS = {"binomial": "log-odds of ", "poisson": "log of the mean of "}


def group_charts(study: RunSet) -> Iterator[Chart]:
    mixtures = [
        each
        for each in study.experiments
        if _is_mixture(each.first)
        and "groups" in about_strategy(each.first.summary["strategy"]).charts
    ]
    left_out: list[str] = []
    for experiment in capped(mixtures, MOST_DETAILED, "experiments with groups", left_out):
        run, result = experiment.first, experiment.first.summary["result"]
        found = [_regressions(run)]
        if len(result["components"]) > 1 and read_clients(run)["component"].notna().any():
            found.append(_memberships(run))
        if len(result["candidates"]) > 1:
            found.append(_bic(result))
        found[0].notes += _kept_at_sites(run) + left_out
        for chart in found:
            chart.title += study.which_run(experiment)
            yield chart


def _is_mixture(run: Run) -> bool:
    return {"components", "candidates", "bic"} <= (run.summary["result"] or {}).keys()


def _regressions(run: Run) -> Chart:
    schema = Schema(**RunFolder(run.folder).read_model()[1]["schema"])
    components = run.summary["result"]["components"]
    fits = pd.DataFrame([each["coefficients"] for each in components], dtype=float)
    fits.index = [f"group {number + 1}" for number in fits.index]
    slopes = fits[schema.terms].to_numpy()
    stretch, shift, _ = schema.to_user_units()
    center, scale = -shift[:-1] / stretch, schema.target_scale / stretch
    at_center = fits["intercept"].to_numpy() + slopes @ center

    family = run.summary["result"].get("family", "gaussian")
    outcome = LINKS.get(family, "") + schema.target
    if family == "binomial" and schema.classes:
        outcome += f" = {schema.classes[1]}"
    notes = [UNCONVERGED] if run.summary["result"].get("converged") is False else []
    groups = capped(fits.index, MOST_SERIES, "groups", notes)
    by_difference = np.argsort(-slopes.std(axis=0) * scale, kind="stable")
    panels = []
    for j in capped(by_difference, MOST_TERMS, "columns, by how much the groups differ,", notes):
        term = schema.terms[j]
        axes, lines = drawing.panel("", term, outcome), {}
        x = center[j] + REACH * scale[j] * np.array([-1, 1])
        if schema.columns and term not in schema.columns:  # a category's level
            x = np.array([0, 1])
            axes.set_xticks(x, ["no", "yes"])
        for k, group in enumerate(groups):
            y = at_center[k] + slopes[k, j] * (x - center[j])
            (lines[group],) = axes.plot(x, y, **drawing.line_style(k))
        drawing.legend(axes, lines)
        panels.append(axes)

    scaled = run.config["data"].get("scale") == "standard"
    caption = f"Each line is one group's regression of {outcome}"
    if len(center) > 1:
        caption += f", with the other columns at {'their means' if scaled else '0'}"
    if scaled:
        caption += f". Lines reach {REACH} standard deviations each way from the mean"
    caption += ". In the tables, a group's weight is its share of the clients"
    if family == "gaussian":
        caption += ", and σ is how far its rows typically lie from its line"
    caption += ". Groups describe the data; they don't explain them."
    terms = capped(fits.columns, MOST_LISTED_TERMS, "coefficients", notes)
    coefficients = fits[terms].T.rename_axis("coefficient").reset_index()
    if "intercept_at_means" in components[0]:  # private EM gives none
        at_means = [each["intercept_at_means"] for each in components]
        coefficients.loc[-1] = ["intercept at the columns' means", *at_means]
    tables = [_overview(run, components), coefficients.sort_index()]
    return Chart("groups", "The fitted groups", caption, panels, notes, tables)


def _overview(run: Run, components: list[dict]) -> pd.DataFrame:
    clients, rows = read_clients(run), []
    for number, component in enumerate(with_sizes(components, clients), 1):
        members = clients.loc[clients["component"] == number]
        surest = members.nlargest(3, f"posterior_{number}")["client"]
        count = component["clients"]
        rows.append((number, component["weight"], count, component.get("sigma"), listed(surest)))
    table = pd.DataFrame(rows, columns=["group", "weight", "clients", "σ", "for example"])
    return table.loc[:, (table.notna() & (table != "")).any()]


def _kept_at_sites(run: Run) -> list[str]:
    count = run.summary["clients"] - read_clients(run)["component"].notna().sum()
    note = f"Sites keep the memberships of {count:,} of the {run.summary['clients']:,} clients."
    return [f"{note} Those are counted in the groups' sizes, but not shown."] if count else []


def _memberships(run: Run) -> Chart:
    clients = read_clients(run).dropna(subset="component")
    posterior = clients.filter(regex=r"^posterior_\d+$").to_numpy(float)
    surety, groups = posterior.max(axis=1), posterior.shape[1]
    order = np.lexsort((-surety, posterior.argmax(axis=1)))
    shown = order[drawing.evenly(len(order), MOST_MEMBERS)]
    names = clients["client"].iloc[shown].tolist()
    axes = drawing.heat_map(posterior[shown], names, "group", "client", "chance of membership", 1)
    ticks = drawing.evenly(groups, 12)
    axes.set_xticks(ticks, [str(tick + 1) for tick in ticks])
    caption = (
        "A row is a client, and its darkest cell is its most likely group. A row with several pale "
        f"cells is a client whose group is uncertain. {(surety >= SURE).sum():,} of "
        f"{len(order):,} clients are at least {SURE:.0%} likely to be in their group. "
        "The run's clients.csv lists them all."
    )
    note = f"Only {len(shown):,} of {len(order):,} clients, evenly spaced, are shown."
    notes = [note] if len(shown) < len(order) else []
    return Chart("memberships", "Who is in which group", caption, [axes], notes)


def _bic(result: dict) -> Chart:
    tried = pd.DataFrame(result["candidates"]).sort_values("components").astype({"bic": float})
    axes, size = drawing.panel("", "number of groups", "BIC"), len(result["components"])
    axes.plot(tried["components"], tried["bic"], **drawing.line_style(0))
    ring = axes.plot(size, result["bic"], "o", color="black", markersize=11, fillstyle="none")
    lines = {"chosen": ring[0]}
    if len(bad := tried[tried["collapsed"]]):
        crosses = axes.plot(bad["components"], bad["bic"], "x", color="black", markersize=10)
        lines["a group collapsed"] = crosses[0]
    drawing.whole_ticks(axes)
    drawing.legend(axes, lines)
    caption = (
        f"BIC weighs a better fit against more groups; lower is better. It chose {size}. Where the "
        "curve is flat, neighbouring numbers describe the data about as well. Numbers that clearly "
        "couldn't win were stopped early, so their BIC may be too high."
    )
    return Chart("bic", "How many groups", caption, [axes])


# -- Q-aggregation's weights as a heat map, with similar clients side by side.

MOST_CLIENTS = 200  # along each side
CAPTION = (
    "Each row is a client's personal model, and a darker cell means that it leans more on that "
    "column's data. The diagonal is each client's weight on itself. Clients with similar weights "
    "are side by side, so a dark square is a set of clients that learn from each other. An even "
    "wash means that they learn from everyone."
)


def weight_charts(study: RunSet) -> Iterator[Chart]:
    weighted = [
        each
        for each in study.experiments
        if RunFolder(each.first.folder).result("weights.csv").is_file()
        and "weights" in about_strategy(each.first.summary["strategy"]).charts
        and each.first.summary["clients"] > 1
    ]
    left_out: list[str] = []
    for experiment in capped(weighted, MOST_DETAILED, "experiments with weights", left_out):
        chart = _weights(experiment.first, list(left_out))
        chart.title += study.which_run(experiment)
        yield chart


def _weights(run: Run, notes: list[str]) -> Chart:
    weights, targets = _read_weights(run)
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


def _read_weights(run: Run) -> tuple[pd.DataFrame, int]:
    """Some targets' weights on all the sources, and the number of targets."""
    kinds = {"target": str, "source": str, "weight": float}
    with reading(path := RunFolder(run.folder).result("weights.csv")):
        pairs = pd.read_csv(path, dtype=kinds, keep_default_na=False)
    targets = np.asarray(pairs["target"].unique())
    shown = targets[drawing.evenly(len(targets), MOST_CLIENTS)]
    pairs = pairs[pairs["target"].isin(shown)]
    table = pairs.pivot(index="target", columns="source", values="weight").loc[shown].fillna(0)
    table = table.rename(index=files.from_csv_cell, columns=files.from_csv_cell)

    sizes = read_clients(run).set_index("client")["train_rows"].iloc[: run.summary["clients"]]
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
