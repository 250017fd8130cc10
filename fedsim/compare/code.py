"""Digests of a run's code and starting model, so that a change makes its result stale."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from fedsim.config.checking import targets
from fedsim.config.config import Config

ONLY_SHOW_RESULTS = ("compare", "report")
CODE_KEYS = (("data", "factory"), ("data", "transform"), ("partition", "partitioner"))


def digests(config: Config) -> list[str]:
    found = [_of_fedsim(), *map(_digest, own_files(config))]
    if config.init is not None:  # if it has no model, the run will say so
        found.append(_digest(config.init.glob("model.safetensors")))
    return found


def own_files(config: Config) -> list[set[Path]]:
    """For each module that the config names and that isn't fedsim's."""
    named = [config.tree[group].get(key) for group, key in CODE_KEYS]
    code = [*targets(config.tree), *(name for name in named if "." in str(name))]
    modules = sorted({name.rpartition(".")[0] for name in code})
    return [_files(name, config.workdir) for name in modules if name.partition(".")[0] != "fedsim"]


def fedsim_files() -> set[Path]:
    """Those that a run's results depend on."""
    files = set()
    for package in ("fedsim", "fedsim.strategies", "fedsim.clients"):
        root = Path(str(resources.files(package)))
        inside = (path.relative_to(root) for path in root.rglob("*.py"))
        files |= {root / path for path in inside if path.parts[0] not in ONLY_SHOW_RESULTS}
    return files


@cache
def _of_fedsim() -> str:
    return _digest(fedsim_files())


def _files(module: str, workdir: Path) -> set[Path]:
    """The module, wherever it is, and all that it imports from the working folder."""
    installed = _origin(module)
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


def _origin(module: str) -> str | None:
    """The same before and after it is imported, which a transform is only when a run starts."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    try:
        spec = find_spec(module)
    except (ImportError, SyntaxError, ValueError):  # the run will say so, or its sites have it
        return None
    return spec.origin if spec and spec.has_location else None


def _imports(file: Path, place: tuple[str, ...]) -> Iterator[list[str]]:
    """Dotted names, in parts. The last may be a module or something in one."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # the run will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = [*place[: -node.level], *filter(None, (node.module or "").split("."))]
            yield from ([*package, alias.name] for alias in node.names)


def _digest(files: Iterable[Path]) -> str:
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()
