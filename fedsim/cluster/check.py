"""`fedsim cluster check`: is a site ready, what does it publish, and what would a run get?"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError, counted
from fedsim.cluster import flower, network
from fedsim.cluster.node import LOGIN
from fedsim.config import overrides
from fedsim.config.config import Config
from fedsim.data.spelling import name_key
from fedsim.data.tables.reader import TableReader
from fedsim.site import published, terms
from fedsim.site.allowed import config_at
from fedsim.site.charter import FEWEST_SITES, unpinned
from fedsim.site.data import SiteData
from fedsim.site.gate import small_cells
from fedsim.site.rules import ROWS_REFUSED, sends_unallowed_rows
from fedsim.site.run import Holdings, check_at_gate
from fedsim.site.settings import ANY_TARGET, Site

CONNECT_SECONDS = 10


def check(folder: Path, words: list[str]) -> None:
    """`words` are those of a run to try. Every part is tried, so that all faults show at once."""
    site, faults = Site.open(folder), list[InputError | RunError]()
    parts: list[Callable[[], None]] = [lambda: _show_site(site, words), lambda: _connect(site)]
    for part in parts:
        try:
            part()
        except (InputError, RunError) as error:
            faults.append(error)
    if faults:
        raise type(faults[0])("\n".join(map(str, faults)))
    _say("The site is ready." if site.charter is not None else str(unpinned(folder)))


def _show_site(site: Site, words: list[str]) -> None:
    holdings = Holdings.of(site)
    _say(*terms.standing(site, holdings.ledger))
    for advice in site.advice():
        console.warn(advice)
    if holdings.published is not None:
        _show_table(site, holdings.published)
    if words or holdings.published is None:
        _show_run(site, holdings, words)


def _show_table(site: Site, table: published.Published) -> None:
    rows, kept = len(table.blank), len(table.kept)
    title = f"The site publishes {kept:,} of its file's {counted(rows, 'row')}"
    if table.persons is not None:
        title += f", of {len(set(table.persons[table.kept])):,} people"
    console.show_table(f"{title}:", published.shown(site, table), most_rows=None)
    if blanked := int(table.blanked.sum()):
        _say(
            f"It blanks {counted(blanked, 'cell')}, or {table.blanked_share:.1%}, so that no two "
            "fits differ by a few people. To lose fewer, take columns that are often missing or "
            "have rare levels out of `columns`, or merge levels with `recode`. Do so before the "
            "first run, as the gate refuses fits whose rows differ by a few from earlier ones."
        )
    if where := site.data.get("where"):
        _say(f"Of these rows, runs use only those where {where}, as its data.where says.")
    for warning in table.warnings:
        console.warn(warning)
    path = site.folder / "published.csv"
    files.write_secret(path, files.to_csv(table.table(site.client_column)).encode())
    _say(f"The table is in {path}, for your own eyes. Its rows never leave the site.")


def _show_run(site: Site, holdings: Holdings, words: list[str]) -> None:
    kind = "npz" if str(site.data.get("path")).lower().endswith(".npz") else "csv"
    kind = "torch" if site.data.get("factory") else kind
    usual = [] if any(word.startswith("data=") for word in words) else [f"data={kind}"]
    tree = overrides.compose([*usual, *words])
    masked = site.secure or (site.charter is not None and len(site.charter.sites) >= FEWEST_SITES)
    is_noise_only = site.is_noise_only
    if words:
        site = site.for_run(tree)
    else:  # no method is named, and any will do to read the file
        site = replace(site, methods=None, private_methods=None)
        site = site if is_noise_only else site.for_run(tree)
    config, chosen = _config(site, tree)
    if holdings.published is None:  # here its errors may quote the file
        _say(f"The data can be read, and have {len(config.data.load().y):,} rows.")
    if words and sends_unallowed_rows(site, config.make_client()):
        raise InputError(ROWS_REFUSED)
    data = SiteData(site, config, holdings.published)
    asked = terms.columns_of(data.outline())
    sizes = data.rehearsed_sizes(masked, refusing=bool(words))
    if holdings.gate is not None and site.budget is None:
        cells = check_at_gate(holdings.gate, data.asked(), site, config.make_client())
        thin = [cell.variables for cell in small_cells(cells, site.least_rows)]
        for names in map(" and ".join, dict.fromkeys(thin)):
            console.warn(
                f"The cross table of {names} has a small cell here. The run is refused unless its "
                "sums are masked, and the sites together have enough people in that cell."
            )
    if words:
        lines = terms.spelled(terms.terms_of(config, masked) | asked)
    elif chosen:
        lines = [f"Columns: {', '.join([*asked['columns'], asked['target']])}"]
    else:
        lines = terms.spelled(asked)
    if is_noise_only and not words:
        _say("A run must add its noise here. Give its words to see what it would get.")
        _say(*(f"  {line}" for line in lines))
        return
    _say("This run would get:" if words else "A run without noise would get:")
    _say(*(f"  {line}" for line in lines + terms.leaving(site, config, masked)))
    small = terms.few_rows(site, config, sizes, len(asked["columns"]))
    for warning in terms.exposure(site, config, masked) + small:
        console.warn(warning)


def _config(site: Site, tree: dict[str, Any]) -> tuple[Config, bool]:
    """Also whether the target is a column that was chosen here, for want of a run's."""
    asked = tree["data"]
    named = site.data.get("target") or site.data.get("formula") or asked.get("formula")
    if named or asked.get("target") != "???":
        return config_at(site, tree), False

    def with_target(name: str) -> Config:
        return config_at(site, tree | {"data": asked | {"target": name}})

    if site.publishes:
        raise InputError("Add data.target=NAME or a formula to the command.")
    reader = with_target(ANY_TARGET).data
    if not isinstance(reader, TableReader):
        raise InputError("Add data.target=NAME to the command.")
    taken = [reader.client or "", *reader.exclude, *(reader.features or [])]
    names = [name for name in reader.header() if name_key(name) not in map(name_key, taken)]
    faults = []
    for name in reversed(names):
        try:
            with_target(name).data.load()
            return with_target(name), True
        except InputError as error:  # another column may do
            faults.append(error)
            if len(faults) == 3:
                break
    raise faults[0] if faults else InputError("The file has no column left to be a run's target.")


def _connect(site: Site) -> None:
    """As the node would. It doesn't log in, as that would take the place of one that is running."""
    flower.read_login(site.folder / LOGIN)
    network.check_expiry(site.folder)
    try:
        with network.client(site.server, site.folder) as http:
            response = http.get("/v1/fleet/pull-messages", timeout=CONNECT_SECONDS)
        if response.is_server_error:
            response.raise_for_status()
    except httpx.HTTPError as error:
        raise network.unreachable(site.server, error) from None
    _say(f"{site.server} answers, and has this study's certificate.")


def _say(*lines: str) -> None:
    for line in lines:
        console.say(terms.one_line(line), stderr=False)
