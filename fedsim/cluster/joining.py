"""`fedsim cluster join` and `trust`: a member's folder, with its own keys and the charter."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from fedsim.base import files, written
from fedsim.base.errors import InputError
from fedsim.cluster import analyst, flower, network, templates
from fedsim.cluster.draft import draft
from fedsim.cluster.folder import Invitation
from fedsim.cluster.node import LOGIN
from fedsim.site.budget import LEDGER, Ledger
from fedsim.site.charter import CARD, CHARTER, NAME, Card, Charter, Identity
from fedsim.site.settings import FILE, FORMAT, Site, parse_address


def join(
    folder: Path, invitation: Invitation, is_analyst: bool = False, data: Path | None = None
) -> None:
    """Given again, it takes the invitation's address and certificate, and keeps all else."""
    parse_address(invitation.server, "The invitation's address")
    other_roles = ("cluster.yaml", FILE if is_analyst else analyst.FILE)
    if any((folder / file).exists() for file in other_roles):
        raise InputError(f"{folder} already has another role in a study. Give a new folder.")
    if data is not None and not data.exists():
        raise InputError(f"--data: there is no {data}. Give the site's file.")
    name = _name(folder)
    if folder.is_file() or not re.fullmatch(NAME, name):
        raise InputError(
            f"{name!r} can't be a member's folder, whose name is the member's. Use up to 32 "
            "letters, digits, dots, dashes and underscores, and begin with a letter or digit."
        )
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    own: dict[str, Any] = {"name": name, **Identity(folder, create=True).public}
    files.write_text(folder / network.AUTHORITY, invitation.authority)
    network.check_expiry(folder)
    if is_analyst:
        described = {"format": files.FORMAT, "name": name, "server": invitation.server}
        files.write_text(folder / analyst.FILE, yaml.safe_dump(described, sort_keys=False))
        Card(role="analyst", **own).write(folder / CARD)
    else:
        _join_as_site(folder, invitation, own, data)


def trust(folder: Path, path: Path) -> Charter:
    if not (folder / CARD).exists():
        raise InputError(f"{folder} has no {CARD}. `fedsim cluster join` makes a member's folder.")
    own = Card.read(folder / CARD)
    charter = Charter.read(path).with_own(folder, own.name)
    if own not in charter.members:
        raise InputError(
            f"The charter has an older card of {own.name}. Send {folder / CARD} to the coordinator."
        )
    charter.write(folder / CHARTER)
    return charter


def _name(folder: Path) -> str:
    """A folder that was moved keeps its member's name."""
    for file in (folder / FILE, folder / analyst.FILE):
        if file.exists():
            return str(written.as_typed(_settings(file).get("name")))
    return folder.name


def _settings(path: Path) -> dict[str, Any]:
    stored = files.marked_yaml(path)
    return {"format": files.check_format(stored, path, FORMAT)} | stored


def _join_as_site(
    folder: Path, invitation: Invitation, own: dict[str, Any], data: Path | None
) -> None:
    path = folder / FILE
    is_bundle = path.exists() and _settings(path)["format"] < FORMAT
    if is_bundle or not (folder / LOGIN).exists():  # the coordinator made a bundle's key
        files.write_secret(folder / LOGIN, flower.login_keys()[0])
    login = flower.spelled(flower.read_login(folder / LOGIN).public_key())
    Card(role="site", login=login, **own).write(folder / CARD)
    templates.write_service("node", folder)
    if not path.exists():
        if not (folder / LEDGER).exists():
            files.write_text(folder / LEDGER, Ledger.EMPTY)
        files.write_text(path, templates.filled(FILE, format=FORMAT, name=own["name"]))
    text = SettingsText(path)
    if is_bundle:
        _upgrade(text, _settings(path))
    text.put("server", _scalar(invitation.server))
    stored = _settings(path).get("data") or {}
    if data is not None:
        place = data.relative_to(folder) if data.is_relative_to(folder) else data
        text.put("path", _scalar(str(place)), within="data")
    text.save()
    if (data or stored.get("path")) and _settings(path).get("columns") is None:
        for key, value in draft(Site.open(folder, drafting=True)).items():
            text.put(key, value)
        text.save()


def _upgrade(text: "SettingsText", stored: dict[str, Any]) -> None:
    """A bundle of version 0.2 or earlier keeps its rules, so that its stopped runs can go on."""
    text.put("format", str(FORMAT))
    text.remove("roster")
    text.put("secure", "false" if stored.get("roster") is None else "true")
    text.put("columns", "all  # set it to null, and join again, for a draft of a published table")
    if stored.get("budget") is not None:  # which ruled out every run without the site's noise
        text.put("private_methods", json.dumps(written.settled(stored.get("methods"))))
        text.put("methods", "[]")
    elif "methods" not in stored:
        text.put("methods", "null")


def _scalar(text: str) -> str:
    return yaml.safe_dump(text, default_style="'", width=2**20, allow_unicode=True).strip()


class SettingsText:
    """site.yaml as its operator wrote it. A change keeps the comments and the spelling."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, files.read_text(path)

    def put(self, key: str, value: str, within: str | None = None) -> None:
        if (found := self._find(key, within)) is not None:
            gap = "" if value.startswith("\n") else " "
            self._replace(found[0].end_mark.index, _end(found[1]), f":{gap}{value}")
        elif within is None:
            self._text = f"{self._text.rstrip()}\n\n{key}: {value}\n"
        else:
            raise InputError(f"{self._path} has no {within}.{key}. Add it there.")

    def remove(self, key: str) -> None:
        if (found := self._find(key)) is not None:
            self._replace(found[0].start_mark.index, _end(found[1]), "")

    def save(self) -> None:
        files.write_text(self._path, self._text)

    def _find(self, key: str, within: str | None = None) -> Any:
        """YAML's nodes of the key and of its value, or None."""
        if within is None:
            node = yaml.compose(self._text)
        else:
            node = block[1] if (block := self._find(within)) else None
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        return next((pair for pair in pairs if pair[0].value == key), None)

    def _replace(self, start: int, end: int, text: str) -> None:
        self._text = self._text[:start] + text + self._text[end:]


def _end(node: Any) -> int:
    """A block's own mark lies after the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(last, tuple) else last)
    return node.end_mark.index
