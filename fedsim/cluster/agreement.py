"""Before round 1: the sites' columns must agree, and their clients are numbered."""

import hashlib
import json
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.cluster import kinds
from fedsim.cluster.grid import SiteGrid
from fedsim.cluster.versions import versions
from fedsim.data import left_out
from fedsim.method.census import Census

FIXES = {
    "the target": "Set data.task.",
    "the outcome": "Make data.positive agree.",
    "a row": "Make them alike.",
}


def take_census(
    grid: SiteGrid, sites: list[str], tree: dict[str, Any], secure: bool, resumes: str | None = None
) -> tuple[Census, list[str]]:
    """Also gives the parts of the sites' layouts whose kinds the server had to settle."""
    opening: dict[str, Any] = {"config": json.dumps(tree), "versions": json.dumps(versions())}
    opening |= {"secure": True, "sites": json.dumps(sites)} if secure else {}
    opening |= {"resumes": resumes} if resumes else {}
    outlines = dict(zip(sites, grid.set_up("site.open", [opening] * len(sites)), strict=True))
    settled = kinds.settled(list(outlines.values()))
    _check_layouts({site: outline["layout"] | settled for site, outline in outlines.items()})
    # Clients that never train have the last numbers.
    sites = sorted(sites, key=lambda site: bool(_untrained(outlines[site])))
    grid.reorder(sites)
    outlines = {site: outlines[site] for site in sites}
    for site in sites[:-1]:
        if untrained := _untrained(outlines[site]):
            raise InputError(
                f"At site {site}, these clients have only test rows: {listed(untrained)}. "
                "Only one site may have such clients. Remove their rows, or let some train."
            )
    names, warnings = _names(outlines)
    counts = [len(outline["names"]) for outline in outlines.values()]
    bounds = np.cumsum([0, *counts])
    shared = {"kinds": json.dumps(settled)} if settled else {}
    remarks = grid.set_up("site.split", [{"first": int(first)} | shared for first in bounds[:-1]])
    warnings += _left_out(dict(zip(sites, remarks, strict=True)), outlines)
    if imputing := [site for site, outline in outlines.items() if outline.get("imputes_unlisted")]:
        console.warn(  # at once, as a private run keeps no warnings about the data
            f"At {listed(imputing)}, any level that data.public doesn't list is imputed, whatever "
            "data.missing says, as a budget doesn't let a run choose which rows count. List every "
            "level, or have data.public set in site.yaml."
        )
    missing = {}
    for site, remark in zip(sites, remarks, strict=True):
        if count := remark.get("warnings"):
            noun = "warning" if count == 1 else "warnings"
            warnings.append(
                f"Site {site} has {count} {noun} about its data. "
                "Ask its operator to look at the node's output."
            )
        for part in remark.get("withheld", ()):
            warnings.append(f"Site {site} leaves {part} rows unscored, as they are under min_cell.")
        for client, cells in (remark.get("missing") or {}).items():
            missing[client if client in names else f"{site}/{client}"] = cells
    scored = np.repeat([outline["scores"] for outline in outlines.values()], counts)
    silent = [site for site, outline in outlines.items() if not outline["scores"]]
    if silent and secure:
        scored[:] = False
    if "mechanism" in tree["privacy"]:  # it has no exact scores in any case
        silent = []
    if silent and secure:
        warnings.append(
            f"The run has no scores, as a secure sum needs every site, and these keep theirs: "
            f"{listed(silent)}. A site does so if it has fewer training rows than min_cell."
        )
    elif silent:
        warnings.append(
            f"Scores stay at these sites, and are left out: {listed(silent)}. Their operators can "
            "set allow_rows if a site has several clients. "
            "A site also keeps them if it has a client with fewer rows than min_cell."
        )
    census = Census(
        names=names,
        population=sum(outline["trained"] for outline in outlines.values()),
        bounds=bounds,
        target=outlines[sites[0]]["target"],
        fingerprint=hashlib.sha256(json.dumps([sites, names.tolist()]).encode()).hexdigest(),
        warnings=warnings,
        missing=_table(missing) if missing else None,
        imputed=any(remark.get("imputed") for remark in remarks),
        scored=scored,
        least_scored=max(outline.get("least_scored", 1) for outline in outlines.values()),
        kept_back=np.repeat([not each.get("rows", True) for each in outlines.values()], counts),
    )
    return census, list(settled)


def _left_out(remarks: dict[str, Any], outlines: dict[str, Any]) -> list[str]:
    """Warnings of the rows that have a missing cell, as far as the sites tell of them."""
    if not (losing := [site for site, remark in remarks.items() if "lost" in remark]):
        return []
    kept = pd.Series({site: remark["kept"] for site, remark in remarks.items() if "kept" in remark})
    if any(remarks[site]["lost"] is None for site in losing):
        whose = f" at {listed(losing, 10)}. Under secure sums, only they know how many"
    else:
        lost = pd.Series({site: remarks[site]["lost"] for site in losing})
        whose = f": {left_out.by_owner(lost, kept)}"
    warnings = [f"Rows with a missing cell are left out{whose}.{left_out.main_owner(kept)}"]
    for site in losing:
        if gone := sorted({*(remarks[site].get("missing") or ())} - {*outlines[site]["names"]}):
            warnings.append(f"No row is left of these clients of site {site}: {listed(gone)}.")
    return warnings


def _untrained(outline: dict[str, Any]) -> list[str]:
    return outline["names"][outline["trained"] :]


def _check_layouts(layouts: dict[str, dict[str, str]]) -> None:
    for part in dict.fromkeys(part for layout in layouts.values() for part in layout):
        found = {site: layout.get(part, "absent") for site, layout in layouts.items()}
        usual = Counter(found.values()).most_common(1)[0][0]
        if odd := [site for site, kind in found.items() if kind != usual]:
            fix = "Choose the columns with data.features, and name codes in data.categorical."
            raise InputError(
                f"Site {odd[0]} differs: {part} is {found[odd[0]]} there, but {usual} at "
                f"{listed(site for site in found if site not in odd)}. " + FIXES.get(part, fix)
            )


def _names(outlines: dict[str, Any]) -> tuple[pd.Index, list[str]]:
    pairs = [(site, name) for site, outline in outlines.items() for name in outline["names"]]
    names = pd.Index([name for _, name in pairs], dtype=str)
    if names.is_unique:
        return names, []
    warning = "Some clients at different sites share a name, so all are named SITE/CLIENT."
    return pd.Index([f"{site}/{name}" for site, name in pairs], dtype=str), [warning]


def _table(missing: dict[str, dict[str, int]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(missing, "index").fillna(0).astype(int).rename_axis("client")
