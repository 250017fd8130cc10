"""What a run asks of a site, and what it would get, in words for the site's operator."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedsim.base.errors import counted
from fedsim.config import overrides
from fedsim.config.config import Config
from fedsim.data.tables.reader import TableReader
from fedsim.site.allowed import is_among
from fedsim.site.budget import Ledger
from fedsim.site.data import COLUMN
from fedsim.site.settings import USUAL_METHODS, Site, reader_defaults

ROWS_A_COLUMN = 3  # with fewer, a regression's sums come near to fixing the rows
ADDERS = {
    "local": "this site adds the noise",
    "central": "the analyst adds the noise",
    "distributed": "each site adds a share of the noise",
}


def terms_of(config: Config, masked: bool) -> dict[str, Any]:
    """Plain values, as the record has them."""
    terms: dict[str, Any] = {"method": config.strategy_name, "rounds": config.rounds}
    # A run can give its method any name, so the code that answers is named too.
    terms |= {"code": config.tree["strategy"]["client"]["_target_"], "masked": masked}
    terms |= {"formula": config.tree["data"].get("formula"), "guarantee": None}
    if where := config.tree["data"].get("where"):
        terms["where"] = where
    if (privacy := config.privacy) is not None:
        stated = {key: getattr(privacy, key) for key in ("mechanism", "epsilon", "delta", "trust")}
        terms["guarantee"] = stated | {"unit": config.strategy.unit}
    return terms


def columns_of(outline: dict[str, Any]) -> dict[str, Any]:
    """From a site's reply to the opening step."""
    layout = outline["layout"]
    columns = [part.removeprefix(COLUMN) for part in layout if part.startswith(COLUMN)]
    rows = [f"(rows {layout['a row']})"] if "a row" in layout else []
    return {"columns": columns + rows, "target": outline["target"]}


def spelled(terms: dict[str, Any]) -> list[str]:
    """A line for each of the terms that is known."""
    lines = [f"Analyst: {terms['analyst']}"] if "analyst" in terms else []
    if "code" in terms:
        rounds = counted(terms["rounds"], "round")
        lines.append(f"Method: {terms['method']} ({terms['code']}), up to {rounds}")
    elif "method" in terms:
        lines.append(f"Method: {terms['method']}")
    if "columns" in terms:
        lines += [f"Columns: {', '.join(terms['columns'])}", f"Target: {terms['target']}"]
    if terms.get("formula"):
        lines.append(f"Formula: {terms['formula']}")
    if terms.get("where"):
        lines.append(f"Rows: those with {terms['where']}")
    if (stated := terms.get("guarantee")) is not None:
        lines.append(
            f"Guarantee: ε={stated['epsilon']:g}, δ={stated['delta']:g} for each {stated['unit']}, "
            f"by {stated['mechanism']}; {ADDERS[stated['trust']]}"
        )
    elif "guarantee" in terms:
        lines.append("Guarantee: none, as no noise is added")
    if "masked" in terms:
        lines.append("Sums: masked" if terms["masked"] else "Sums: not masked")
    if verdicts := terms.get("verdicts"):
        lines.append(f"Verdicts: {'; '.join(f'{name}, {text}' for name, text in verdicts.items())}")
    return lines


def changes(tree: dict[str, Any]) -> list[str]:
    """A line for each key of a run's config that differs from its default."""
    usual = overrides.compose([])
    usual["data"] = reader_defaults(tree["data"]["_target_"])
    # The method's settings are shown in full, and its client's class with its name.
    tree = {"edition": 1} | tree | {"strategy": {"_target_": tree["strategy"]["_target_"]}}
    return [f"Not the default: {word}" for word in _differing(tree, usual, "")]


def _differing(asked: dict[str, Any], usual: dict[str, Any], prefix: str) -> Iterator[str]:
    for key, value in asked.items():
        if not prefix and isinstance(value, dict):
            yield from _differing(value, usual.get(key) or {}, f"{key}.")
        elif value != usual.get(key):
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"


def standing(site: Site, ledger: Ledger) -> list[str]:
    """What the operator should know before any run."""
    lines = []
    if (budget := site.budget) is not None:
        spent = f"ε={ledger.spent():.4g} of {budget.epsilon:g} is spent"
        lines.append(f"Budget: {spent}, at δ={budget.delta:g} for each {budget.unit}")
    if site.charter is not None:
        lines.append(f"The charter's fingerprint: {site.charter.fingerprint}")
    if site.approval == "manual":
        lines.append("Each run waits for `fedsim cluster approve`.")
    return lines


def leaving(site: Site, config: Config, masked: bool) -> list[str]:
    """What the analyst would get."""
    sizes = "under masks the" if masked and not config.shows_sizes else "the clients'"
    items = [f"the names of the columns and of the clients, and {sizes} numbers of rows"]
    if not config.data.public:
        own = "each column's mean and variance, or its levels and their counts"
        hidden = "each column's levels, and under masks its sums or its levels' counts"
        items.append(hidden if masked else own)
        if site.min_cell is None and not masked:
            items.append("each column's least and greatest value")
    if config.privacy is None and not masked:
        items.append("the counts of missing cells")
    items.append("the method's sums over the rows, in each round")
    if config.score_share:
        items.append("scores, as a part of the privacy plan")
    elif config.privacy is None:
        items.append("scores")
    if site.allow_rows or config.make_client().sends_rows:
        items.append("any results for each client that the method asks for, such as own models")
    if config.privacy is None and isinstance(config.data, TableReader):
        items.append(
            "whether rows are left out, whether each column disagrees with the other sites', and "
            "whether another site holds the same rows"
        )
    return [f"Would leave: {item}" for item in items]


def exposure(site: Site, config: Config, masked: bool) -> list[str]:
    """Warnings that need no look at the data."""
    warnings, privacy = [], config.privacy
    is_guarded = site.publishes and site.min_cell and is_among(config.tree, USUAL_METHODS)
    if privacy is None and not (masked or is_guarded):
        warnings.append(
            "The analyst sees this site's own sums without noise. They can reveal rows."
        )
    elif privacy is None and not is_guarded:
        warnings.append(
            "The sums are masked, but their total has no noise. It can reveal rows, as of a level "
            "that only this site has."
        )
    elif privacy is not None and privacy.trust == "central":
        seen = "the total of the sums" if masked else "this site's own sums"
        warnings.append(f"The analyst sees {seen} before she adds the noise, and must be trusted.")
    if site.allow_rows and privacy is None:
        warnings.append(
            "With allow_rows, the method can send results for each client, without masks. From "
            "those of a small client, whoever gets them could rebuild its rows."
        )
    return warnings


def few_rows(site: Site, config: Config, sizes: np.ndarray, columns: int) -> list[str]:
    """Warnings, from the clients' numbers of training rows."""
    if site.budget is not None and config.privacy is not None and config.privacy.trust == "local":
        return []
    enough = ROWS_A_COLUMN * (columns + 1)
    if sizes.sum() < enough:
        return [
            f"This site has only {sizes.sum():,} training rows for {columns:,} columns, so its "
            "sums may be enough to rebuild them."
        ]
    small = np.count_nonzero((sizes > 0) & (sizes < enough))
    if small and site.allow_rows:
        return [
            f"{small:,} of this site's clients have under {enough:,} training rows, so results "
            "for each client may be enough to rebuild them."
        ]
    return []


def one_line(text: object) -> str:
    """What an analyst chose can't pass for a line of ours, or reorder the screen."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))
