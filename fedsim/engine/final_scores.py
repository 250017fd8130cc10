"""A finished model's scores: over all rows, by client, by random group, and its calibration."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import listed
from fedsim.data import random_groups, ranking, scores
from fedsim.engine import private_scores
from fedsim.engine.loop import Loop
from fedsim.method.federation import Federation
from fedsim.privacy.form import SCORES
from fedsim.protocol.messages import GROUPED, INFLUENCE, SCORE, Reply
from fedsim.stats.response import Response


@dataclass
class FinalScores:
    metrics: dict[str, Any] = field(default_factory=dict)  # of summary.json
    by_client: list[pd.DataFrame] = field(default_factory=list)  # columns of clients.csv
    by_group: Arrays = field(default_factory=dict)
    calibration: pd.DataFrame | None = None

    def add(self, name: str, other: "FinalScores") -> None:
        """Those of another model of the same run, under its name."""
        self.metrics |= {f"{name}_{k}": v for k, v in other.metrics.items() if _is_score(k)}
        self.by_group |= {f"{name}_{k}": v for k, v in other.by_group.items() if _is_score(k)}
        self.by_client += [
            each.filter(filter(_is_score, each)).add_prefix(f"{name}_") for each in other.by_client
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {random_groups.FILE: pd.DataFrame(self.by_group)} if self.by_group else {}
        if self.calibration is not None:
            tables[ranking.CALIBRATION_FILE] = self.calibration
        return tables


def final_scores(loop: Loop, fitted: Arrays, **options: Any) -> FinalScores:
    """On validation and test rows; where there are no test rows, on training rows instead."""
    noisy: dict[str, Any] = {}
    # The budget has no part for a report's other models.
    if loop.private is not None and loop.private.plan.bounds(SCORES) and not options:
        noisy = private_scores.metrics(loop.federation, loop.private.plan, fitted)
    if loop.config.is_release:
        return FinalScores(noisy)
    found = _exact_scores(loop, fitted, options)
    for name, value in noisy.items():  # what a release would have shown
        if name.endswith("_noise"):
            found.metrics[name] = value
        elif isinstance(value, float):
            found.metrics[f"noisy_{name}"] = value
    return found


def _exact_scores(loop: Loop, fitted: Arrays, options: dict[str, Any]) -> FinalScores:
    federation = loop.federation
    if federation.schema.is_survival:  # the event is no class to be scored
        return FinalScores()
    response = Response.marked(federation.schema, fitted)
    metric = federation.model.metric if response.is_usual else response.task.metric
    found = FinalScores({f"test_{metric}": None})
    for part in ("test" if federation.sizes["test"].any() else "train", "validation"):
        asked = options | {"part": part, "detailed": True} | _grouping(loop, part)
        reply = _poll(federation, fitted, asked)
        if not len(reply.clients):
            continue
        found.metrics |= scores.pool(reply, part, federation.population)
        found.by_client.append(pd.DataFrame(scores.by_client(reply, part), reply.clients))
        groups = random_groups.of(reply.sums)
        if "calibration" in reply.sums and part != "validation":
            found.calibration = ranking.calibration(reply["calibration"])
        if groups and found.metrics.get(f"{part}_auc") is not None:
            groups |= _auc_by_group(federation, fitted, asked, reply)
        found.by_group |= {f"{part}_{name}": totals for name, totals in groups.items()}
    return found


def _grouping(loop: Loop, part: str) -> dict[str, str | int]:
    federation = loop.federation
    if part == "train":
        return {}
    if not federation.secure:
        return {GROUPED: "clients" if loop.config.data.split == "clients" else "rows"}
    # Every site must fill every group, or a group's total would be that of fewer sites.
    by_site = np.diff(np.r_[0, np.cumsum(federation.sizes[part])][federation.bounds])
    count = min(random_groups.GROUPS, int(by_site.min()) // federation.least_scored)
    return {GROUPED: count} if count > 1 else {}


def _poll(federation: Federation, fitted: Arrays, options: dict[str, Any]) -> Reply:
    """With warnings of what the scores lack."""
    part, warnings = options["part"], federation.warnings
    clients = federation.scorable(part)
    reply = federation.poll(federation.about_model(SCORE, fitted, **options), clients)
    if (
        federation.secure
        and not len(clients)
        and (federation.sizes[part] * federation.scored).any()
    ):
        warnings.append(
            f"There are no {part} scores, as a secure sum needs {part} rows at every site."
        )
    if len(absent := np.setdiff1d(clients, reply.clients, assume_unique=True)):
        names = listed(federation.names[absent])
        warnings.append(f"The {part} scores lack these absent clients: {names}.")
    if reply.sums.get("coarse"):
        warnings.append(
            f"{part}_auc is approximate: a site with min_cell or without allow_rows sends "
            "only coarse bins, and leaves out a class with very few rows."
        )
    return reply


def _auc_by_group(
    federation: Federation, fitted: Arrays, options: dict[str, Any], first: Reply
) -> Arrays:
    """A row's part in the AUC depends on all the others, so it takes a second request."""
    if first["coarse"] or len(first["histograms"]) > 1:
        return {}
    influence = {INFLUENCE: ranking.auc_influence(first["histograms"][0])}
    request = federation.about_model(SCORE, fitted | influence, **options)
    reply = federation.poll(request, first.clients)
    is_whole = np.array_equal(reply.clients, first.clients)
    return {"auc": random_groups.of(reply.sums)["auc"]} if is_whole else {}


def _is_score(key: str) -> bool:
    """Whether it is about the model, and not only about the rows."""
    return not (key.startswith("constant_") or key.endswith(("_rows", "_observed_share")))
