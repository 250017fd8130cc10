"""`fedsim cluster check`: is a site ready, and what would a run get from it?"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.cluster import flower, roster, terms
from fedsim.cluster.budget import Ledger
from fedsim.cluster.node import check_bundle, standing
from fedsim.cluster.site import Site
from fedsim.cluster.site_data import SiteData
from fedsim.cluster.site_sender import ROWS_REFUSED
from fedsim.config import overrides
from fedsim.config.config import Config
from fedsim.data.readers.spelling import name_key
from fedsim.data.readers.table import TableReader

CONNECT_SECONDS = 10
ANY_TARGET = "(the run's)"


def check(folder: Path, words: list[str]) -> None:
    """`words` are those of a run to try. Every part is tried, so that all faults show at once."""
    _show_identity(folder)
    site, faults = Site.open(folder), list[InputError | RunError]()
    parts: list[Callable[[], None]] = [
        lambda: _show_rules(site),
        lambda: _show_run(site, words),
        lambda: _connect(site),
    ]
    for part in parts:
        try:
            part()
        except (InputError, RunError) as error:
            faults.append(error)
    if faults:
        raise type(faults[0])("\n".join(map(str, faults)))
    _say("The site is ready.")


def _show_identity(folder: Path) -> None:
    """Before site.yaml is checked, as the operators need their lines to complete it."""
    stored = {}
    with suppress(InputError):
        stored = files.read_yaml(folder / "site.yaml")
    # If the file is unreadable it may have a roster, and a new key would hide the old one's loss.
    pinned = stored.get("roster") is not None if stored else _mentions_a_key(folder)
    key = roster.identity(folder, create=not pinned).public_key()
    _say("This site's line for a roster:", f"  {stored.get('name', 'NAME')}: {roster.spelled(key)}")
    if not pinned:
        _say(
            "No roster is pinned, so sums leave without masks. To pin one, get every site's line "
            "from its operator. In site.yaml, change `roster: null` to `roster:`, and put them "
            "all under it, indented."
        )


def _mentions_a_key(folder: Path) -> bool:
    return b"ssh-ed25519" in (folder / "site.yaml").read_bytes()


def _show_rules(site: Site) -> None:
    _say(*standing(site, Ledger(site.folder / "ledger.json", site.budget)))
    for advice in site.advice():
        console.warn(advice)


def _show_run(site: Site, words: list[str]) -> None:
    if not words:  # no method is named, and any will do to read the file
        site = replace(site, methods=None)
    config, chosen = _config(site, words)
    source = config.data.load()  # here its errors may quote the file
    _say(f"The data can be read, and have {len(source.y):,} rows.")
    if words and config.make_client().sends_rows and not site.allow_rows:
        raise InputError(ROWS_REFUSED)
    if (
        site.budget is not None
        and words
        and getattr(config.privacy, "trust", "") in ("", "central")
    ):
        raise InputError("This site has a budget, and would refuse a run without its own noise.")
    data = SiteData(site, config)
    asked = terms.columns_of(data.outline())
    sizes = data.rehearsed_sizes(refusing=bool(words))
    if words:
        lines = terms.spelled(terms.terms_of(config, site.roster is not None) | asked)
    elif chosen:
        lines = [f"Columns: {', '.join([*asked['columns'], asked['target']])}"]
    else:
        lines = terms.spelled(asked)
    if site.budget is not None and not words:
        _say("A run must add its noise here. Give its words to see what it would get.")
        _say(*(f"  {line}" for line in lines))
        return
    _say("This run would get:" if words else "A run without noise would get:")
    _say(*(f"  {line}" for line in lines + terms.leaving(site, config) + terms.verdicts(config)))
    small = terms.few_rows(site, config, sizes, len(asked["columns"]))
    for warning in terms.exposure(site, config) + small:
        console.warn(warning)


def _config(site: Site, words: list[str]) -> tuple[Config, bool]:
    """Also whether the target is a column that was chosen here, for want of a run's."""
    kind = "npz" if str(site.data.get("path")).lower().endswith(".npz") else "csv"
    kind = "torch" if site.data.get("factory") else kind
    usual = [] if any(word.startswith("data=") for word in words) else [f"data={kind}"]
    tree = overrides.compose([*usual, *words])
    asked = tree["data"]
    named = site.data.get("target") or site.data.get("formula") or asked.get("formula")
    if named or asked.get("target") != "???":
        return site.config(tree), False

    def with_target(name: str) -> Config:
        return site.config(tree | {"data": asked | {"target": name}})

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
    """It doesn't log in, as that would take the place of a node that is running."""
    check_bundle(site)
    try:
        trusted = ssl.create_default_context(cafile=site.folder / "ca.crt")
    except ssl.SSLError:
        raise InputError(f"{site.folder / 'ca.crt'} is damaged. Copy it again.") from None
    flower.bypass_proxies()
    try:
        url = f"https://{site.server}/v1/fleet/"
        status = httpx.get(url, verify=trusted, timeout=CONNECT_SECONDS).status_code
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise RunError(
                f"What answers at {site.server} does not have this cluster's certificate "
                f"({error}). Check `server` in site.yaml, and that no proxy replaces certificates."
            ) from None
        raise RunError(
            f"{site.server} can't be reached ({error}). Is the server running, and its port open?"
        ) from None
    if httpx.codes.is_server_error(status):
        raise RunError(
            f"The gateway at {site.server} answers, but the server behind it does not (HTTP "
            f"status {status}). Have `fedsim cluster server` started again."
        )
    _say(f"{site.server} answers, and has this cluster's certificate.")


def _say(*lines: str) -> None:
    for line in lines:
        console.say(terms.one_line(line), stderr=False)
