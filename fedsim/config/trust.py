"""What a stored config may import and call. Its folder may have come from anyone."""

import importlib.util
import os
import re
import shlex
import symtable
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fedsim.base import given, renames, settings
from fedsim.base.errors import InputError
from fedsim.config.options import BUILT_IN

# The keys that name code, besides each `_target_`.
OTHER_KEYS = ("data.factory", "data.transform", "strategy.stock", "partition.partitioner")
# Whatever these keys name is called only if it is a subclass of the proper base.
SUBCLASSES = {
    "strategy._target_": r"fedsim(\.strategies(\.\w+)+)?",
    "strategy.client._target_": r"fedsim(\.clients(\.\w+)+)?",
    "strategy.stock": r"flwr\.serverapp\.strategy(\.\w+)?",
    "partition.partitioner": r"flwr_datasets\.partitioner(\.\w+)?",
}


class Named(NamedTuple):
    """A class or function that a config names, and the block in which it does so."""

    key: str
    module: str
    name: str
    block: dict[str, Any]

    @property
    def target(self) -> str:
        return f"{self.module}.{self.name}"


class Untrusted(InputError):
    """Whoever catches it knows how the folder was opened, and so fills in the `way` to go on."""

    modules: list[str]
    way = ""

    def __str__(self) -> str:
        return f"{self.args[0]}\nThat code would run as you. If you trust it, use:\n  {self.way}"

    def in_command(self, *words: str) -> "Untrusted":
        flags = [word for module in self.modules for word in ("--trust", module)]
        self.way = shlex.join(["fedsim", *words, *flags])
        return self


def named(block: Any, path: str = "") -> Iterator[Named]:
    """At any depth, since a user's constructor may hand a block on to Hydra."""
    entries = enumerate(block) if isinstance(block, list) else ()
    for key, value in block.items() if isinstance(block, dict) else entries:
        if (key == "_target_" or f"{path}{key}" in OTHER_KEYS) and "." in str(value):
            module, _, name = renames.current(str(value)).rpartition(".")
            yield Named(f"{path}{key}", module, name, block)
        else:
            yield from named(value, f"{path}{key}.")


def all_of(tree: dict[str, Any]) -> list[str]:
    """The trust for a config that came from the user's own words, which have been imported."""
    return [
        name
        for each in named(tree)
        if each.target in settings.located and each.module in sys.modules and not _is_built_in(each)
        for name in (each.module, each.target)
    ]


@contextmanager
def vetted(
    folder: Path, tree: dict[str, Any], trust: Sequence[str], download: bool = False
) -> Iterator[Path]:
    """Refuse a stored config, or let it be built. Gives the folder to import its modules from."""
    origins = _Origins(folder, tree.get("workdir"), trust)
    wanted = [each for each in named(tree) if not _is_built_in(each)]
    for each in wanted:
        if not all(part.isidentifier() for part in each.target.split(".")):
            raise InputError(f"{each.key} in {folder} is not of the form module.Name.")
    added: list[str] = []
    try:
        origins.hide_folder()
        wanted = [each for each in wanted if not _is_torchs(each)]
        origins.refuse({each.module: each for each in wanted if not origins.allow(each.module)})
        found = [origins.find(each.module) for each in wanted]
        if any(origins.is_stored(file) for each in found for file in each.files):
            _stop_hiding()  # a trusted module may import its neighbours
        elif str(tree.get("runtime", {}).get("_target_")).endswith(".RayRuntime"):
            origins.refuse_within_reach()
        places = list(dict.fromkeys(each.place for each in found if each.place))
        added = [str(place) for place in places if str(place) not in sys.path]
        sys.path += added
        with settings.from_storage(download):
            origins.refuse(
                {home: each for each in wanted if (home := origins.borrowed_from(each))}, True
            )
            yield next((place for place in places if place != Path.cwd()), Path.cwd())
    finally:
        _stop_hiding()
        sys.path[:] = [entry for entry in sys.path if entry not in added]


def refuse_links(folder: Path) -> None:
    """Before writing in a stored folder, where a link could lead to any file of the user's."""
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            refuse_link(Path(parent, name))


def refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(
            f"{path} is a link, through which fedsim might write elsewhere. Remove it, or put a "
            "copy of what it leads to in its place."
        )


def _is_built_in(each: Named) -> bool:
    if each.target in (given.DATA, given.MODULE):  # they only hand over what the user gave
        return True
    if each.key in SUBCLASSES:
        return bool(re.fullmatch(SUBCLASSES[each.key], each.module))
    group, _, key = each.key.partition(".")
    return key == "_target_" and each.target in _targets_of(group)


@cache
def _targets_of(group: str) -> set[str]:
    files = (file for file in BUILT_IN.glob("*/*.yaml") if file.parent.name == group)
    return {
        name for file in files for name in re.findall(r"_target_: (\S+)", file.read_text("utf-8"))
    }


def _is_torchs(each: Named) -> bool:
    """A layer, or one of torchvision's classifiers without weights. These only make tensors."""
    if not each.key.startswith("model."):
        return False
    if each.module == "torch.nn":
        from torch import nn

        found = getattr(nn, each.name, None)
        return isinstance(found, type) and issubclass(found, nn.Module)
    if each.module == "torchvision.models" and not _has_weights(each):
        from torchvision import models

        return each.name in models.list_models(models)
    return False


def _has_weights(each: Named) -> bool:
    return each.block.get("weights") is not None or bool(each.block.get("pretrained"))


class _Found(NamedTuple):
    files: list[Path]  # that importing a module would run: those of its packages, and its own
    place: Path | None  # the folder that must be searched for it


class _Origins:
    """Where modules would come from, found without importing them."""

    def __init__(self, folder: Path, workdir: object, trust: Sequence[str]) -> None:
        self._folder, self._trust = folder, list(trust)
        self._stored = folder.resolve()
        if (self._stored.parent.parent / "compare.yaml").is_file():
            self._stored = self._stored.parent.parent
        self._places = [Path.cwd(), Path(str(workdir or ".")).absolute(), folder]
        self._is_stored_folder = cache(self._leads_inside)

    def find(self, module: str) -> _Found:
        top, *rest = module.split(".")
        if top == "__main__":  # it is running, and no file takes its place
            return _Found([], None)
        installed = None
        with suppress(ImportError, ValueError):
            installed = importlib.util.find_spec(top)
        # A folder without an __init__.py hides nothing of its name.
        first = installed.origin if installed else None
        for place in self._places:
            there = PathFinder.find_spec(top, [str(place)])
            is_hidden = first and not (there and _is_same(first, there.origin))
            if not is_hidden and (files := _files(there, rest)):
                return _Found(files, place)
        return _Found(_files(installed, rest), None)

    def allow(self, module: str) -> bool:
        return self._is_trusted(module) or self._is_own(module)

    def _is_trusted(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self._trust)

    def _is_own(self, module: str) -> bool:
        if module == "__main__":  # the user's script or notebook
            return True
        files, place = self.find(module)
        is_here = place == Path.cwd() and module.partition(".")[0] != "fedsim"
        return is_here and bool(files) and not any(map(self.is_stored, files))

    def borrowed_from(self, each: Named) -> str | None:
        """The module that defines a name which an allowed one merely imports, unless allowed."""
        if each.target in self._trust:
            return None
        files = self.find(each.module).files
        with suppress(IndexError, KeyError, OSError, SyntaxError, ValueError):
            source = importlib.util.decode_source(files[-1].read_bytes())
            symbol = symtable.symtable(source, each.module, "exec").lookup(each.name)
            if symbol.is_assigned() and not symbol.is_imported():
                return None
        found = settings.locate(each.target, each.key)
        home = str(getattr(found, "__module__", None) or type(found).__module__)
        is_kin = home.partition(".")[0] == each.module.partition(".")[0]
        return None if self.allow(home) or (is_kin and self._is_trusted(each.module)) else home

    def refuse(self, wanted: dict[str, Named], borrowed: bool = False) -> None:
        if not wanted:
            return
        lines = [
            f"  {each.key}={each.target}: {self._reason(module, each, borrowed)}"
            for module, each in wanted.items()
        ]
        error = Untrusted("\n".join([f"{self._folder} names code that needs your trust.", *lines]))
        error.modules = [*self._trust, *wanted]
        raise error

    def _reason(self, module: str, each: Named, borrowed: bool) -> str:
        if borrowed:
            return f"{each.module} only imports it from {module}."
        if module == "torchvision.models" and _has_weights(each):
            return f"{module} may download its weights."
        if module.partition(".")[0] == "fedsim":
            return f"{module} is fedsim's, but this is none of that key's options."
        if not (files := self.find(module).files):
            return f"the module {module} is not in the current folder."
        where = "in the run's" if any(map(self.is_stored, files)) else "outside the current"
        return f"the module {module} is {files[-1]}, {where} folder."

    def is_stored(self, file: Path) -> bool:
        file = file.absolute()
        return self._is_stored_folder(file.parent) or (
            file.is_symlink() and self._leads_inside(file)
        )

    def _leads_inside(self, path: Path) -> bool:
        """Also where a link takes it out again. This program's own environment never counts."""
        prefix = Path(sys.prefix).resolve()
        if prefix.is_relative_to(self._stored) and path.resolve().is_relative_to(prefix):
            return False
        return any(each.resolve().is_relative_to(self._stored) for each in (path, *path.parents))

    def hide_folder(self) -> None:
        """Libraries try to import optional packages, whose names a stored file could take."""
        hiding: Any = _Hiding(self)
        sys.meta_path[:] = [hiding if each is PathFinder else each for each in sys.meta_path]

    def refuse_within_reach(self) -> None:
        """Ray's processes search the current folder, and nothing can be hidden from them."""
        if Path.cwd() == self._stored.parent or self._leads_inside(Path.cwd()):
            for file in self._stored.rglob("*"):
                if file.name.endswith(tuple(all_suffixes())):
                    raise InputError(
                        f"Ray's nodes could import {file}. Remove it, or resume the run from "
                        "a folder that is neither the run's nor the one just above it."
                    )


class _Hiding(PathFinder):
    """Python's search of sys.path, blind to a stored folder."""

    def __init__(self, origins: _Origins) -> None:
        self._origins = origins

    def find_spec(  # type: ignore[override]
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        is_hidden = spec and spec.origin and self._origins.is_stored(Path(spec.origin))
        return None if is_hidden else spec


def _stop_hiding() -> None:
    sys.meta_path[:] = [PathFinder if isinstance(each, _Hiding) else each for each in sys.meta_path]


def _is_same(file: str, other: str | None) -> bool:
    return other is not None and Path(file).resolve() == Path(other).resolve()


def _files(spec: ModuleSpec | None, parts: list[str]) -> list[Path]:
    """Of a package, and on down to its submodule. None at all if there is no such module."""
    specs = [spec]
    for part in parts:
        within = list(spec.submodule_search_locations or ()) if spec else []
        specs.append(spec := PathFinder.find_spec(part, within))
    if spec is None or not spec.has_location:
        return []
    return [Path(str(each.origin)) for each in specs if each and each.has_location]
