"""A digest of the code that a run would use, so that an edit makes its result stale."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib import resources
from modulefinder import ModuleFinder
from pathlib import Path

from fedsim.config import Config, targets

ONLY_SHOW_RESULTS = ("compare", "report")


def digests(config: Config) -> list[str]:
    modules = sorted({target.rpartition(".")[0] for target in targets(config.tree)})
    own = [name for name in modules if name.partition(".")[0] != "fedsim"]
    return [_of_fedsim(), *(_digest(_files(name, config.workdir)) for name in own)]


@cache
def _of_fedsim() -> str:
    files = set()
    for package in ("fedsim", "fedsim.strategies", "fedsim.clients"):
        root = Path(str(resources.files(package)))
        inside = (path.relative_to(root) for path in root.rglob("*.py"))
        files |= {root / path for path in inside if path.parts[0] not in ONLY_SHOW_RESULTS}
    return _digest(files)


def _files(module: str, workdir: Path) -> set[Path]:
    """The module, and all that it imports from the working folder."""
    finder = ModuleFinder([str(workdir)], excludes=["fedsim"])
    try:
        finder.import_hook(module)
    except (ImportError, SyntaxError):
        finder.modules.clear()  # it is installed elsewhere
    found = [sys.modules.get(module), *finder.modules.values()]
    return {Path(file) for each in found if (file := getattr(each, "__file__", None))}


def _digest(files: Iterable[Path]) -> str:
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()
