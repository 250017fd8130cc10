"""Files written from templates: site.yaml, the gateway's config and systemd's units."""

import getpass
import re
import sys
from importlib import resources
from pathlib import Path
from string import Template

from fedsim.base import files


def filled(template: str, **values: object) -> str:
    return Template((resources.files(__name__) / template).read_text("utf-8")).substitute(values)


def write_service(command: str, folder: Path) -> Path:
    """A unit that runs the server or a node, with this installation and as this user."""
    path = folder / f"fedsim-{command}.service"
    words = [sys.executable, "-m", "fedsim", "cluster", command, str(folder.absolute())]
    start = " ".join(_quoted(word).replace("$", "$$") for word in words)
    values = {"user": getpass.getuser(), "start": start, "folder": _quoted(words[-1])}
    files.write_text(path, filled("unit.service", command=command, **values))
    return path


def _quoted(word: str) -> str:
    escaped = re.sub(r'[\\"\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'
