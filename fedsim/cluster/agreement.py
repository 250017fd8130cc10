"""Before round 1: the analyst checks that the sites agree, and numbers their clients."""

import hashlib
import json
from collections import Counter
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.cluster.codes import RECODE, check_codes
from fedsim.cluster.grid import SiteGrid
from fedsim.config.config import Config
from fedsim.data import dataset, disagreement
from fedsim.data.dataset import EACH_CLIENT
from fedsim.data.disagreement import Verdict, copy_message
from fedsim.data.rows import PARTS
from fedsim.data.spelling import to_number
from fedsim.data.statistics import Description, pool_moments
from fedsim.method.federation import Census
from fedsim.method.strategy import Strategy
from fedsim.participation import All
from fedsim.site.allowed import describes
from fedsim.site.charter import FEWEST_SITES
from fedsim.site.comparison import COMPARE, MATCH
from fedsim.site.data import COLUMN, TARGET, settled_kinds
from fedsim.site.run import versions

# -- The columns and the clients.

WHY_EMPTY = "each row has a missing cell, or fails data.where"
FIXES = {
    "the target": "Set data.task.",
    "the outcome": "Make data.positive agree.",
    "a row": "Make them alike.",
}


def take_census(
    grid: SiteGrid, tree: dict[str, Any], secure: bool, resumes: str | None = None
) -> tuple[Census, list[str]]:
    """Also gives the parts of the sites' layouts whose kinds the server had to settle."""
    opening: dict[str, Any] = {"config": json.dumps(tree), "versions": json.dumps(versions())}
    opening |= {"resumes": resumes} if resumes else {}
    outlines, empty = _open(grid, opening, secure), list[str]()
    wants_any = describes(tree) and not tree["data"].get("features")
    doubts = check_codes(outlines, only_compared=describes(tree))
    if attestations := {site: each["empty"] for site, each in outlines.items() if "empty" in each}:
        empty = list(attestations)
        _refuse_too_few(grid.sites, empty, secure)
        grid.begin_anew(without=empty)
        outlines = _open(grid, opening | {"empty": json.dumps(attestations)}, secure)
    unshared = _unshared(outlines) if wants_any and not empty else []
    if unshared and (shared_columns := _shared(outlines)):
        narrowed = tree | {"data": tree["data"] | {"features": shared_columns}}
        grid.begin_anew(without=[])
        census, settled_parts = take_census(grid, narrowed, secure)
        census.warnings.append(
            f"Columns that some site lacks are left out: {listed(unshared, 30)}."
        )
        return census, settled_parts
    settled = settled_kinds(list(outlines.values()))
    _check_layouts({site: outline["layout"] | settled for site, outline in outlines.items()})
    outlines = _untrained_last(outlines)
    grid.reorder(list(outlines))
    census = _number_clients(grid, outlines, settled, empty, secure)
    census.warnings += doubts
    has_no_model = all(each.get("fits_alone") for each in outlines.values())
    if "mechanism" not in tree["privacy"] and not has_no_model:  # or it has no exact scores anyway
        census.warnings += _kept_scores(outlines, secure)
    return census, list(settled)


def _number_clients(
    grid: SiteGrid,
    outlines: dict[str, Any],
    settled: dict[str, str],
    empty: list[str],
    secure: bool,
) -> Census:
    """The sites then split their rows, and remark on them."""
    sites, (names, warnings) = grid.sites, _names(outlines)
    if empty:
        warnings.append(f"These sites take no part, as {WHY_EMPTY}: {listed(empty)}.")
    counts = [len(outline["names"]) for outline in outlines.values()]
    bounds = np.cumsum([0, *counts])
    remarks = grid.split(bounds, {"kinds": json.dumps(settled)} if settled else {})
    by_site = dict(zip(sites, remarks, strict=True))
    warnings += _blanked(outlines) + _left_out(by_site, outlines) + _remarked(by_site)
    if imputing := [site for site, outline in outlines.items() if outline.get("imputes_unlisted")]:
        console.warn(  # at once, as a private run keeps no warnings about the data
            f"At {listed(imputing)}, any level that data.public doesn't list is imputed, whatever "
            "data.missing says, as a budget doesn't let a run choose which rows count. List every "
            "level, or have data.public set in site.yaml."
        )
    gives_scores = [outline["scores"] for outline in outlines.values()]
    scored = np.repeat(gives_scores, counts)
    if secure and not all(gives_scores):
        scored[:] = False
    lists = [set(each["methods"]) for each in outlines.values() if each.get("methods") is not None]
    return Census(
        methods=set.intersection(*lists) if lists else None,
        names=names,
        population=sum(outline["trained"] for outline in outlines.values()),
        bounds=bounds,
        target=outlines[sites[0]]["target"],
        fingerprint=hashlib.sha256(json.dumps([sites, names.tolist()]).encode()).hexdigest(),
        warnings=warnings,
        missing=_missing_cells(by_site, names),
        imputed=any(remark.get("imputed") for remark in remarks),
        scored=scored,
        most_groups={
            part: min(each["groups"][part] for each in remarks) for part in PARTS[1:] if secure
        },
        flow=_flow(remarks),
        all_coarse=all(outline.get("coarse") for outline in outlines.values()),
        cells=sorted({cell for remark in remarks for cell in remark.get("cells", ())}),
        kept_back=np.repeat([not each.get("rows", True) for each in outlines.values()], counts),
    )


def _open(grid: SiteGrid, opening: dict[str, Any], secure: bool) -> dict[str, Any]:
    sites = grid.sites
    opening = opening | ({"secure": True, "sites": json.dumps(sites)} if secure else {})
    return dict(zip(sites, grid.set_up("site.open", [opening] * len(sites)), strict=True))


def _shared(outlines: dict[str, Any]) -> list[str]:
    first, *others = (outline["layout"] for outline in outlines.values())
    parts = (part for part in first if all(part in other for other in others))
    return [part.removeprefix(COLUMN) for part in parts if part.startswith(COLUMN)]


def _unshared(outlines: dict[str, Any]) -> list[str]:
    parts = {part for outline in outlines.values() for part in outline["layout"]}
    columns = {part.removeprefix(COLUMN) for part in parts if part.startswith(COLUMN)}
    return sorted(columns.difference(_shared(outlines)))


def _refuse_too_few(sites: list[str], empty: list[str], secure: bool) -> None:
    if len(sites) - len(empty) < (FEWEST_SITES if secure else 1):
        masks = f", and secure sums need {FEWEST_SITES} sites" if secure else ""
        raise InputError(
            f"At {listed(empty)}, {WHY_EMPTY}{masks}. Leave out the emptiest columns, which "
            "`fedsim describe` shows, or widen data.where."
        )


def _blanked(outlines: dict[str, Any]) -> list[str]:
    shares = [
        f"{each['blanked']}% at {site}" for site, each in outlines.items() if each.get("blanked")
    ]
    said = (
        "So that no small group can be singled out, some cells are blanked in the sites' published "
        f"tables, and count as missing: up to {listed(shares, 10)}. Rare levels lose most."
    )
    return [said] if shares else []


def _left_out(remarks: dict[str, Any], outlines: dict[str, Any]) -> list[str]:
    """Warnings of the rows that have a missing cell, as far as the sites tell of them."""
    if not (losing := [site for site, remark in remarks.items() if "lost" in remark]):
        return []
    kept = pd.Series({site: remark["kept"] for site, remark in remarks.items() if "kept" in remark})
    whose = dataset.by_owner(pd.Series({site: remarks[site]["lost"] for site in losing}), kept)
    warnings = [f"Rows with a missing cell are left out: {whose}.{dataset.main_owner(kept)}"]
    for site in losing:
        if gone := sorted({*(remarks[site].get("missing") or ())} - {*outlines[site]["names"]}):
            warnings.append(f"No row is left of these clients of site {site}: {listed(gone)}.")
    return warnings


def _remarked(remarks: dict[str, Any]) -> list[str]:
    warnings = []
    for site, remark in remarks.items():
        if count := remark.get("warnings"):
            noun = "warning" if count == 1 else "warnings"
            warnings.append(
                f"Site {site} has {count} {noun} about its data. "
                "Ask its operator to look at the node's output."
            )
        for part in remark.get("withheld", ()):
            warnings.append(f"Site {site} leaves {part} rows unscored, as they are under min_cell.")
        if columns := remark.get("undescribed"):
            warnings.append(
                f"Site {site} gives no {listed(columns, 20)} for this cohort, as that could single "
                "out a few people, so its rows count as missing there. Widen data.where, or merge "
                "rare levels in a formula, as in I(stage > 2)."
            )
    return warnings


def _kept_scores(outlines: dict[str, Any], secure: bool) -> list[str]:
    if not (silent := [site for site, outline in outlines.items() if not outline["scores"]]):
        return []
    if secure:
        return [
            "The run has no scores, as a secure sum needs every site, and these keep theirs: "
            f"{listed(silent)}. A site does so if it has fewer training rows than min_cell."
        ]
    return [
        f"Scores stay at these sites, and are left out: {listed(silent)}. Their operators can "
        "set allow_rows if a site has several clients. "
        "A site also keeps them if it has a client with fewer rows than min_cell."
    ]


def _flow(remarks: list[dict[str, Any]]) -> dict[str, int]:
    steps = [each["flow"] for each in remarks if "flow" in each]
    return {step: sum(each[step] for each in steps) for step in (steps[0] if steps else ())}


def _untrained(outline: dict[str, Any]) -> list[str]:
    return outline["names"][outline["trained"] :]


def _untrained_last(outlines: dict[str, Any]) -> dict[str, Any]:
    """Clients that never train must have the last numbers."""
    sites = sorted(outlines, key=lambda site: bool(_untrained(outlines[site])))
    for site in sites[:-1]:
        if untrained := _untrained(outlines[site]):
            raise InputError(
                f"At site {site}, these clients have only test rows: {listed(untrained)}. "
                "Only one site may have such clients. Remove their rows, or let some train."
            )
    return {site: outlines[site] for site in sites}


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


def _missing_cells(remarks: dict[str, Any], names: pd.Index) -> pd.DataFrame | None:
    missing = {
        client if client in names else f"{site}/{client}": cells
        for site, remark in remarks.items()
        for client, cells in (remark.get("missing") or {}).items()
    }
    if not missing:
        return None
    return pd.DataFrame.from_dict(missing, "index").fillna(0).astype(int).rename_axis("client")


# -- The server's part in comparing the sites. It sees verdicts, and none of a site's statistics.

CONVERT = " An operator needn't edit the file: see `recode` and `multiply` in site.yaml."


def compare_sites(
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
        warnings += disagreement.verdict_warnings(name, judged, sites, details.__getitem__)
    if warnings:
        warnings[-1] += CONVERT
    for pair in _copies(grid, {site: bytes(reply["blinded"]) for site, reply in replies.items()}):
        warnings.append(f"Sites {copy_message(pair)}")
        if not resuming:
            raise InputError(
                f"{warnings[-1]} Have their operators check data.path, or leave one out with "
                "runtime.sites."
            )
    return warnings


def refuse_other_codes(sites: list[str], told: list[Description], settled: list[str]) -> None:
    """Numbers may pass for levels that other sites have too, as 2 does beside 3+."""
    for part in (part for part in settled if part != TARGET):
        columns = [each["columns"][part.removeprefix(COLUMN)] for each in told]
        has_words = [any(to_number(v) is None for v in each["levels"]) for each in columns]
        worded = [site for site, has in zip(sites, has_words, strict=True) if has]
        known = {v for c, has in zip(columns, has_words, strict=True) if has for v in c["levels"]}
        for site, column in zip(sites, columns, strict=True):
            if worded and column["levels"] and known.isdisjoint(column["levels"]):
                raise InputError(
                    f"Site {site} differs: {part} is numbers there, but words at {listed(worded)}. "
                    f"{RECODE} If they mean other things, name the column in data.categorical."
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
    if len(points) < 2 or frozenset(points) in grid.known_to_differ:
        return []
    replies = grid.ask(MATCH, json.dumps([point.hex() for point in points.values()]))
    twice = {
        site: dict(zip(points, map(bytes, reply["blinded"]), strict=True))
        for site, reply in replies.items()
        if site in points
    }
    if not (pairs := [[a, b] for a, b in combinations(twice, 2) if twice[a][b] == twice[b][a]]):
        grid.known_to_differ.add(frozenset(twice))
    return pairs


# -- What the server refuses of a secure run, before any site is asked.

UNMASKED = "Or use runtime.secure=false, if the sites' operators have set `secure: false`."


def check_secure_run(config: Config) -> None:
    strategy, privacy = config.strategy, config.privacy
    for hook in ("configure_train", "aggregate_train"):
        if getattr(type(strategy), hook) is not getattr(Strategy, hook):
            raise InputError(
                f"strategy={config.strategy_name} reads each site's reply itself, which secure "
                "sums hide. Use a method written with `request` and `update`, such as fedavg. "
                + UNMASKED
            )
    if config.participation.dropout:
        raise InputError(f"A secure sum needs every site. Use participation.dropout=0. {UNMASKED}")
    if config.data.test_client is not None or config.data.split == EACH_CLIENT:
        raise InputError(
            "Secure sums can't leave a client out, as the sums with it and without it would show "
            f"its own. Use data.split=rows. {UNMASKED}"
        )
    asks_everyone = privacy is not None and strategy.unit == "example"
    adds_noise = privacy is not None and privacy.trust != "central"
    if not (isinstance(config.participation, All) or asks_everyone or adds_noise):
        raise InputError(
            "Secure sums over changing clients would show the difference between them. Use "
            "participation=all, or have the sites add noise with privacy.trust=distributed. "
            + UNMASKED
        )


def check_secure_sites(sites: list[str], known: list[str], min_nodes: int | None) -> None:
    if len(known) < FEWEST_SITES:
        raise InputError(
            f"Secure sums need {FEWEST_SITES} sites or more, as each of two could subtract its own "
            f"sum from the total. Add a site. {UNMASKED}"
        )
    if set(sites) != set(known) or min_nodes not in (None, len(sites)):
        raise InputError(
            "A secure sum needs every site, as two sums that differ by one site would show that "
            f"site's. Leave runtime.sites and runtime.min_nodes out. {UNMASKED}"
        )
