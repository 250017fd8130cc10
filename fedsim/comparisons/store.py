"""A comparison's runs. Each is named by a digest of its config, data and code, and is run once."""

import ast
import hashlib
import json
import re
import secrets
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import resources
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import ModuleType

import numpy as np

from fedsim.base import console, files, given
from fedsim.base.errors import InputError
from fedsim.config import trust
from fedsim.config.checking import targets
from fedsim.config.config import Config
from fedsim.data.schema import Schema
from fedsim.engine.resuming import PATIENCE_KEYS
from fedsim.runtimes.local import simulated_data

# -- Digests of a run's code and starting model, so that a change makes its result stale.

ONLY_SHOW_RESULTS = ("comparisons", "report")
CODE_KEYS = (("data", "factory"), ("data", "transform"), ("partition", "partitioner"))


def code_digests(config: Config) -> list[str]:
    found = [_of_fedsim()]
    found += [_of_own(module, config.workdir) for module in _own_modules(config)]
    if config.init is not None:  # if it has no model, the run will say so
        found.append(_digest(config.init.glob("model.safetensors")))
    return found


_loaded: dict[Path, tuple[object, str]] = {}  # by file: its module's spec, and its digest then


def _of_own(module: str, workdir: Path) -> str:
    """A notebook goes on running a file as it was imported, so that counts as well as its edit."""
    found, earlier = _files(module, workdir), []
    # Not by getattr, at which a lazy module may import more.
    held = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    specs = {each.get("__file__"): each.get("__spec__") for each in held}
    for file in sorted(found):
        spec, now = specs.get(str(file)), _digest([file])
        known, then = _loaded.get(file, (spec, now))
        # A run may have imported it since it was last seen. A reload makes a new spec.
        then = then if spec is not None and (known is None or known is spec) else now
        _loaded[file] = spec, then
        earlier += [then] if then != now else []
    return "".join([_digest(found), *earlier])


def _own_modules(config: Config) -> list[str]:
    """Those that the config names and that aren't fedsim's."""
    named = [config.tree[group].get(key) for group, key in CODE_KEYS]
    code = [*targets(config.tree), *(name for name in named if "." in str(name))]
    modules = sorted({name.rpartition(".")[0] for name in code})
    return [name for name in modules if name.partition(".")[0] != "fedsim"]


def _has_unseen_code(config: Config) -> bool:
    """As a notebook's classes are, whose edits no file shows."""
    unfiled = (name in sys.modules and not _origin(name) for name in _own_modules(config))
    module, _, name = config.model.target.rpartition(".")
    code = given.code_named(config.model.target)
    is_renamed = code is not None and code is not getattr(sys.modules.get(module), name, None)
    return config.model.target == given.MODULE or is_renamed or any(unfiled)


@cache
def _of_fedsim() -> str:
    """Of the files that a run's results depend on."""
    found = set()
    for package in ("fedsim", "fedsim.strategies", "fedsim.clients"):
        root = Path(str(resources.files(package)))
        inside = (path.relative_to(root) for path in root.rglob("*.py"))
        found |= {root / path for path in inside if path.parts[0] not in ONLY_SHOW_RESULTS}
    return _digest(found)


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


# -- The weights that a run of a user's module starts from. Its constructor may load them anywhere.


def _has_own_module(config: Config) -> bool:
    """A built-in model's weights follow from its config and fedsim's code."""
    return not config.model.target.startswith("fedsim.")


def note_start(config: Config, run: Path) -> None:
    """Once the run has begun, as only then is the encoding of its rows known."""
    if _has_own_module(config) and not (path := _record(run)).exists():
        schema = config.strategy.federation.schema
        path.parent.mkdir(exist_ok=True)
        record = {"schema": schema.stored(), "checksum": _checksum(config, schema)}
        files.write_text(path, json.dumps(record))


def forget_start(run: Path) -> None:
    _record(run).unlink(missing_ok=True)


def _starts_alike(config: Config, run: Path) -> bool:
    """Whether the constructor still gives the weights that the run began with."""
    try:
        record = json.loads(_record(run).read_text())
    except (FileNotFoundError, ValueError):  # it was stopped in its first round
        return False
    return bool(record["checksum"] == _checksum(config, Schema(**record["schema"])))


def _record(run: Path) -> Path:
    return run.parents[1] / "starts" / f"{run.name}.json"


def _checksum(config: Config, schema: Schema) -> int:
    """Of all that the module holds, whether it trains or not, and of which numbers train."""
    import torch

    from fedsim.models.isolation import tensors_of

    model = config.model.build(schema, config.seed, "cpu")
    module = model.network.module
    tensors = [each.detach().to_dense() for each in tensors_of(module) if each.is_leaf]
    # NumPy lacks some of torch's types.
    held = [each.contiguous().reshape(-1).view(torch.uint8).numpy() for each in tensors]
    plain = (value for layer in module.modules() for value in vars(layer).values())
    held += [each for each in plain if isinstance(each, np.ndarray) and not each.dtype.hasobject]
    arrays = {str(place): np.ascontiguousarray(each) for place, each in enumerate(held)}
    return files.checksum({"trained": list(model.layout)}, arrays)


# -- The folder.

COMMAND = "command.txt"
RESULTS = (COMMAND, "table.csv", "table.tex", "by_client.csv", "report.html", "report_figures")


class Store:
    def __init__(self, folder: Path, texts: Sequence[str]) -> None:
        """`texts` are the command's words."""
        self.folder, mark = folder, folder / "compare.yaml"
        if mark.is_file():
            trust.refuse_links(folder)
            files.read_yaml(mark)
        elif folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
            raise InputError(f"{folder} exists, and holds no comparison. Give another out=.")
        else:
            try:
                (folder / "runs").mkdir(parents=True)
                files.write_text(mark, f"format: {files.FORMAT}\n")
            except OSError as error:
                raise InputError(f"{folder} can't be made: {error}. Give another out=.") from None
        self._fingerprints: dict[str, str] = {}
        self._occasion = secrets.token_hex(8)
        texts = [text for text in texts if not text.startswith("jobs=")]  # it changes no result
        self._command, last = shlex.join(["fedsim", "compare", *texts]) + "\n", folder / COMMAND
        self._is_repeated = last.exists() and last.read_bytes() == self._command.encode()
        self._earlier_runs, self._has_reused = set(folder.glob("runs/*")), False

    def path(self, config: Config) -> Path:
        """Runs that differ only in their starting weights are numbered."""
        name = re.sub(r"[^\w.-]", "_", config.strategy_name)
        first = self.folder / "runs" / f"{name}_{self._digest(config)}"
        path, numbers = first, count(2)
        while _has_own_module(config) and path.exists() and not _starts_alike(config, path):
            path = first.with_name(f"{first.name}_{next(numbers)}")
        self._has_reused |= path in self._earlier_runs
        return path

    def refuse_second_release(self, configs: Iterable[Config]) -> None:
        """Of runs that are about to begin, once all their paths have been asked for."""
        if self._is_repeated and not self._has_reused and any(c.is_release for c in configs):
            raise InputError(
                f"This comparison has finished, and its results are in {self.folder}. Its data or "
                "code have changed since, so its private runs would be made again, and spend "
                "their ε a second time. If you mean to, give another out=."
            )

    def claim_results(self) -> None:
        """Set aside the table and the page of any other command, or of other runs."""
        path, runs = self.folder / COMMAND, set(self.folder.glob("runs/*"))
        if path.exists() and not (self._is_repeated and runs <= self._earlier_runs):
            places = (self.folder / "earlier" / str(number) for number in count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in RESULTS:
                if (self.folder / name).exists():
                    (self.folder / name).rename(place / name)
            console.say(f"The table and the page of the last comparison here are now in {place}")
        files.write_text(path, self._command)

    def _digest(self, config: Config) -> str:
        tree = {key: value for key, value in config.tree.items() if key not in ("out", "workdir")}
        if tree["runtime"].get("min_nodes") is None:  # then waiting longer changes no result
            tree["runtime"] = {k: v for k, v in tree["runtime"].items() if k not in PATIENCE_KEYS}
        parts = [tree, self._fingerprint(config), code_digests(config)]
        if _has_unseen_code(config):  # then no earlier comparison's run can be trusted
            parts.append(self._occasion)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    def _fingerprint(self, config: Config) -> str:
        if getattr(config.runtime, "cluster", None):  # the sites keep their data to themselves
            return ""
        key = json.dumps([config.tree[part] for part in ("data", "partition", "seed")])
        if key not in self._fingerprints:
            self._fingerprints[key] = simulated_data(config)[1].fingerprint
        return self._fingerprints[key]
