"""The server's part in comparing the sites. It sees verdicts, and none of a site's statistics."""

import json
from collections import Counter
from itertools import combinations

import numpy as np

from fedsim.base.errors import InputError, listed
from fedsim.cluster import kinds
from fedsim.cluster.grid import SiteGrid
from fedsim.cluster.site_comparison import COMPARE, MATCH
from fedsim.data import copies, disagreement
from fedsim.data.disagreement import Verdict
from fedsim.data.readers.spelling import to_number
from fedsim.data.statistics import Description, pool_moments


def findings(
    grid: SiteGrid, told: list[Description], whole: list[Description], target: str, resuming: bool
) -> list[str]:
    """Warnings, unless a site is a copy.

    Args:
        grid: The sites.
        told: Each site's description, which under secure sums has only its levels' names.
        whole: The descriptions to pool. There are none if the run has public values.
        target: Its name.
        resuming: A run that has begun isn't refused.
    """
    sites, columns = grid.sites, list(told[0]["columns"])
    question = {
        "sites": len(sites),
        "columns": {name: _pooled([each["columns"][name] for each in whole]) for name in columns},
        "target": _pooled([each["target"] for each in whole]),
    }
    replies = grid.ask(COMPARE, json.dumps(question))
    verdicts = np.zeros((len(columns) + 1, len(sites)), int)
    for site, reply in replies.items():
        verdicts[:, sites.index(site)] = reply["verdicts"]
    parts = [[each["columns"][name] for each in told] for name in columns]
    parts.append([each["target"] for each in told])
    warnings = []
    for name, judged, described in zip([*columns, target], verdicts, parts, strict=True):
        alone = _own_levels(described)
        details = [
            f" ({listed(levels)})" if verdict == Verdict.OWN_LEVELS else ""
            for verdict, levels in zip(judged, alone, strict=True)
        ]
        warnings += disagreement.warnings(name, judged, sites, details.__getitem__)
    for pair in _copies(grid, {site: bytes(reply["blinded"]) for site, reply in replies.items()}):
        warnings.append(f"Sites {copies.message(pair)}")
        if not resuming:
            raise InputError(
                f"{warnings[-1]} Have their operators check data.path, or leave one out with "
                "runtime.sites."
            )
    return warnings


def refuse_other_codes(sites: list[str], told: list[Description], settled: list[str]) -> None:
    """Numbers may pass for levels that other sites have too, as 2 does beside 3+."""
    for part in (part for part in settled if part != kinds.TARGET):
        columns = [each["columns"][part.removeprefix(kinds.COLUMN)] for each in told]
        has_words = [any(to_number(v) is None for v in each["levels"]) for each in columns]
        worded = [site for site, has in zip(sites, has_words, strict=True) if has]
        known = {v for c, has in zip(columns, has_words, strict=True) if has for v in c["levels"]}
        for site, column in zip(sites, columns, strict=True):
            if worded and column["levels"] and known.isdisjoint(column["levels"]):
                raise InputError(
                    f"Site {site} differs: {part} is numbers there, but words at {listed(worded)}. "
                    "Code them alike, or name the column in data.categorical."
                )


def _pooled(parts: list[Description]) -> Description | None:
    if not parts:
        return None
    if "levels" in parts[0]:
        return {"levels": sum((Counter(part["levels"]) for part in parts), Counter[str]())}
    if not (moments := pool_moments(parts))["count"]:
        return None
    return {name: moments[name].tolist() for name in ("count", "mean", "variance")}


def _own_levels(columns: list[Description]) -> list[list[str]]:
    holders = Counter(level for column in columns for level in column.get("levels", ()))
    return [[v for v in column.get("levels", ()) if holders[v] == 1] for column in columns]


def _copies(grid: SiteGrid, points: dict[str, bytes]) -> list[list[str]]:
    if len(points) < 2:
        return []
    replies = grid.ask(MATCH, json.dumps([point.hex() for point in points.values()]))
    twice = {
        site: dict(zip(points, map(bytes, reply["blinded"]), strict=True))
        for site, reply in replies.items()
        if site in points
    }
    return [[a, b] for a, b in combinations(twice, 2) if twice[a][b] == twice[b][a]]
