"""A digest of the code that a run would use, so that an edit makes its result stale."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import resources
from pathlib import Path

from fedsim.config.checking import targets
from fedsim.config.config import Config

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
    """The module, wherever it is, and all that it imports from the working folder."""
    installed = getattr(sys.modules.get(module), "__file__", None)
    found: set[Path] = set()
    waiting = [module.split(".")]
    while waiting:
        parts = waiting.pop()
        stems = [workdir.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)]
        for file in (f for stem in stems for f in (Path(f"{stem}.py"), stem / "__init__.py")):
            if parts[0] != "fedsim" and file not in found and file.is_file():
                found.add(file)
                waiting += _imports(file, file.relative_to(workdir).parts)
    return found | ({Path(installed)} if installed else set())


def _imports(file: Path, place: tuple[str, ...]) -> Iterator[list[str]]:
    """Dotted names, in parts. The last may be a module or something in one."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = [*place[: -node.level], *filter(None, (node.module or "").split("."))]
            yield from ([*package, alias.name] for alias in node.names)


def _digest(files: Iterable[Path]) -> str:
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()
