"""The options' files, built in and in the user's conf/, and what each declares about itself."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from pydantic import StrictBool

from fedsim.base import written
from fedsim.base.errors import InputError
from fedsim.base.settings import Names, Whole, arguments

# -- The `_about_` block, in which an option's file tells fedsim how to treat that option.

ABOUT = "_about_"
Problem = Literal["least_squares", "trained", "two_classes", "private"]


@dataclass(frozen=True, kw_only=True)
class AboutStrategy:
    # Where `fedsim compare` picks it unasked, and there the values to try for its keys.
    suits: dict[Problem, dict[str, Any]] = field(default_factory=dict)
    rank: Whole = 100  # the lower comes first
    charts: tuple[Literal["groups", "weights"], ...] = ("groups", "weights")
    note: str = ""
    inference: StrictBool = False  # it takes all complete rows by default, and imputes nothing


@dataclass(frozen=True, kw_only=True)
class AboutModel:
    from_data: Names = field(default_factory=list)  # keys that always take the data's value


ABOUT_KINDS = {"strategy": AboutStrategy, "model": AboutModel}


def _checked_about(keys: dict[str, Any], file: Path) -> Any:
    """The block among the `keys` that an option's own file gives to its group."""
    kind, block = ABOUT_KINDS[file.parent.name], keys[ABOUT]
    if not isinstance(block, dict):
        raise InputError(f"{file}: {ABOUT} must hold `key: value` lines.")
    try:
        about = kind(**arguments(ABOUT, block, kind)[0])
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    # A stored run knows its strategy's name and its model's class, but not their files.
    if block.keys() & {"charts", "note", "inference"} and keys.get("name") != file.stem:
        raise InputError(f"{file}: {ABOUT} is found by the run's name. Add `name: {file.stem}`.")
    if "from_data" in block and "_target_" not in keys:
        raise InputError(f"{file}: {ABOUT} is found by the model's class. Add its `_target_`.")
    for problem, grid in block.get("suits", {}).items():
        if empty := [f"{ABOUT}.suits.{problem}.{key}" for key in grid if grid[key] == []]:
            raise InputError(f"{file}: {empty[0]} is empty. Give it a value.")
    return about


def misplaced_about(place: object) -> InputError:
    return InputError(
        f"{place}: {ABOUT} has no effect here. Put it in the option's own file, "
        "conf/strategy/NAME.yaml or conf/model/NAME.yaml."
    )


# -- The user's config files, in conf/. Each of their keys takes effect, or is refused.

FOLDER = Path("conf")
BUILT_IN = Path(str(resources.files("fedsim.conf")))
OPTIONAL_GROUPS = ("aggregate", "attack", "compression", "clock")  # absent unless they are chosen
# As conf/config.yaml reads them: each overwrites what the earlier ones set.
ORDER = (
    "strategy",
    "partition",
    "model",
    "participation",
    "runtime",
    *OPTIONAL_GROUPS,
    "data",
    "privacy",
)
PACKAGE = re.compile(r"^[ \t]*#+[ \t]*@package:?[ \t]+(\S+)", re.MULTILINE)
HYDRA = re.compile(r"hydra($|[./@])")
NOT_IN_A_SWEEP = re.compile(r"hydra[./](run|help|hydra_help|mode)\b")


def option_files(own: bool = True) -> dict[str, dict[str, Path]]:
    """The file of each option of each config group. The user's `own` are in conf/."""
    found: dict[str, dict[str, Path]] = {}
    for group, name, file in [*(_listed(FOLDER) if own else ()), *_built_in()]:
        found.setdefault(group, {})[name] = file
    return found


def _listed(root: Path) -> list[tuple[str, str, Path]]:
    return [(file.parent.name, file.stem, file) for file in sorted(root.glob("*/[!_]*.yaml"))]


@cache
def _built_in() -> list[tuple[str, str, Path]]:
    return _listed(BUILT_IN)


def search_path(place: str, sweep: bool) -> str:
    """An entry of Hydra's search path, through which a folder is read by the rules here."""
    folder = place.removeprefix("file://")
    if "://" in folder:
        return place
    source = _ForSweeps if sweep else _ForRuns
    Plugins.instance().register(source)
    return f"{source.scheme()}://{Path(folder).absolute()}"


def refuse_unread(callers_config: bool) -> None:
    """Files that Hydra would pass over for another of the same name.

    With `callers_config`, conf/config.yaml belongs to the Hydra program that has called us.
    """
    for file in sorted([*FOLDER.glob("config.y*ml"), *FOLDER.glob("*/*.y*ml")]):
        name = file.relative_to(FOLDER).with_suffix(".yaml")
        if not file.is_file() or (callers_config and file.parent == FOLDER):
            continue
        if (BUILT_IN / name).is_file() and not _is_built_in(file):
            group = "experiment" if file.parent == FOLDER else file.parent.name
            raise InputError(
                f"{file} is never read, as fedsim has a {name} of its own. Put your settings in "
                f"{FOLDER / group / 'NAME.yaml'}, under a new name, and add {group}=NAME."
            )
        if file.suffix == ".yml" and (FOLDER / name).exists():
            raise InputError(f"{file} is never read, as there is a {FOLDER / name}. Keep only one.")


def refuse_idle_hydra(key: str, sweep: bool, place: str = "") -> None:
    if HYDRA.match(key) and not sweep:
        raise InputError(
            f"{place}{key} has no effect here, as only `fedsim run -m` uses Hydra's launchers and "
            "settings. Leave it out."
        )
    if NOT_IN_A_SWEEP.match(key):
        raise InputError(f"{place}{key} has no effect in a sweep. Leave it out.")


def set_by(group: str, option: str) -> dict[str, Any]:
    """What an option of the user's sets, by the keys of a command, to the second level."""
    return _set_by(group, option, _own_file)


def keys_given(typed: Mapping[str, Any]) -> set[str]:
    """To the second level, those that are typed or that an experiment or the user's files set."""
    places = typed.get("hydra.searchpath") or []
    folders = [folder for place in places if (folder := _folder_of(str(place)))]

    def find(name: str) -> Path | None:
        return _own_file(name) or _other_file(name, folders)

    found = dict(typed)
    for group in ("experiment", *reversed(ORDER)):  # each may choose the options after it
        if found.get(group) is not None:
            found = _set_by(group, str(found[group]), find) | found
    keys = {".".join(key.split(".")[:2]) for key in found}
    blocks = {key: value for key, value in typed.items() if isinstance(value, dict)}
    return keys | {f"{key}.{name}" for key, block in blocks.items() for name in block}


def _own_file(name: str) -> Path | None:
    file = FOLDER / name
    return file if file.is_file() and not _is_built_in(file) else None


def _other_file(name: str, folders: Sequence[Path]) -> Path | None:
    """A built-in experiment, or an option on Hydra's search path."""
    if (BUILT_IN / name).is_file():
        return BUILT_IN / name if name.startswith("experiment/") else None
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _folder_of(place: str) -> Path | None:
    scheme, _, path = place.rpartition("://")
    if scheme != "pkg":
        return Path(path)
    with suppress(ImportError, TypeError):
        return Path(str(resources.files(path.replace("/", "."))))
    return None


def _set_by(group: str, option: str, find: Callable[[str], Path | None]) -> dict[str, Any]:
    if (file := find(f"{group}/{option.removesuffix('.yaml')}.yaml")) is None:
        return {}
    tree, package = _read(file)
    found: dict[str, Any] = {}
    for entry in tree.pop("defaults", []):
        if isinstance(entry, str):
            found |= _set_by(group, entry.removeprefix(f"/{group}/").partition("@")[0], find)
        else:
            found |= {key.removeprefix("override /"): name for key, name in entry.items()}
    tree, package = _nested(tree, file), _package(group, package)
    _drop_about(tree, file, group, package)
    for key, value in (tree if package == "_global_" else {package or group: tree}).items():
        if isinstance(value, dict):
            found |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            found[key] = value
    return found


def group_keys(file: Path) -> dict[str, Any]:
    """What an option's file itself gives to its group, with nothing inherited."""
    tree, package = _read(file)
    return written.settled(_block(_nested(tree, file), file.parent.name, package))


def _block(tree: dict[str, Any], group: str, package: str | None) -> dict[str, Any]:
    block = tree.get(group) if package == "_global_" else tree
    return block if isinstance(block, dict) else {}


def _drop_about(tree: dict[str, Any], file: Path, group: str, package: str | None) -> None:
    """Before Hydra can merge it with a parent's."""
    keys = _block(tree, group, package)
    if ABOUT in keys and file.parent.name in ABOUT_KINDS and not file.name.startswith("_"):
        _checked_about(written.settled(keys), file)
        del keys[ABOUT]
    if any(isinstance(block, dict) and ABOUT in block for block in (tree, *tree.values())):
        raise misplaced_about(file)


def _package(group: str, header: str | None) -> str | None:
    return header or ("_global_" if group == "experiment" else None)


def _is_built_in(file: Path) -> bool:
    """As in a clone of fedsim, whose conf/ has the same files."""
    ours = BUILT_IN / file.relative_to(FOLDER)
    return ours.is_file() and ours.read_bytes().split() == file.read_bytes().split()


class _ForRuns(FileConfigSource):
    """Hydra sees a header only on the first line, and takes a dotted key for one name."""

    sweep: ClassVar[bool] = False

    @staticmethod
    def scheme() -> str:
        return "own"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        group = config_path.partition("/")[0]
        tree, package = _read(file)
        tree, package = _nested(tree, file), _package(group, package)
        _drop_about(tree, file, group, package)
        self._check_hydra(tree, file, package)
        if package == "_global_":
            _check_groups(tree, file, group)
        return ConfigResult(
            config=OmegaConf.create(tree),
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header={"package": package},
        )

    def _check_hydra(self, tree: dict[str, Any], file: Path, package: str | None) -> None:
        entries = [
            next(iter(e), "") if isinstance(e, dict) else e for e in tree.get("defaults", [])
        ]
        keys = [str(entry).rpartition(" ")[2].lstrip("/") for entry in entries]
        if package == "_global_" and isinstance(block := tree.get("hydra"), dict):
            keys += [f"hydra.{key}" for key in block]
            if isinstance(block.get("sweep"), dict) and "dir" in block["sweep"]:
                raise InputError(f"{file}: hydra.sweep.dir has no effect. Give the command out=.")
        for key in keys:
            refuse_idle_hydra(key, self.sweep, f"{file}: ")


class _ForSweeps(_ForRuns):
    sweep = True

    @staticmethod
    def scheme() -> str:
        return "own-sweep"


def _read(file: Path) -> tuple[dict[str, Any], str | None]:
    """The keys, and the package that the header names."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if (tree := deepcopy(_parsed(text))) is None:
            raise InputError(f"{file} must hold `key: value` lines, with a space after the colon.")
    except (UnicodeError, yaml.reader.ReaderError):
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(tree.get("defaults", []), list):
        raise InputError(f"{file}: `defaults` must be a list, with a dash before each item.")
    header = PACKAGE.search(text)
    return tree, header[1] if header else None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    """None unless it is a mapping."""
    if not isinstance(yaml.compose(text), yaml.MappingNode | None):
        return None
    tree: Any = OmegaConf.to_container(OmegaConf.create(written.marked_yaml(text)))
    for key in tree:
        if key == "defaults":  # the names of options are text
            tree[key] = written.settled(tree[key], list[dict[str, str | None] | str])
        elif HYDRA.match(str(key)):
            tree[key] = written.settled(tree[key])
    return {written.as_typed(key): value for key, value in tree.items()}


def _nested(tree: dict[str, Any], file: Path) -> dict[str, Any]:
    """With `a.b: 1` as the command takes a.b=1. Further in, a dot may be part of a name."""
    dotted = [key for key in tree if "." in str(key)]
    nested = {key: value for key, value in tree.items() if key not in dotted}
    for key in dotted:
        *parents, last = str(key).split(".", 1 if str(key).startswith("compare.") else -1)
        block: Any = nested
        for name in parents:
            block = block.setdefault(name, {}) if isinstance(block, dict) else None
        if not isinstance(block, dict) or last in block:
            raise InputError(f"{file}: {key} clashes with another of its keys. Set it only once.")
        block[last] = tree[key]
    return nested


def _check_groups(tree: dict[str, Any], file: Path, own_group: str) -> None:
    for group in ORDER:
        if isinstance(option := tree.get(group), str):
            raise InputError(
                f"{file}: `{group}: {option}` chooses no option. "
                f"Write `defaults: [{{override /{group}: {option}}}]`."
            )
        if group in tree and own_group in ORDER[: ORDER.index(group)]:
            raise InputError(
                f"{file} sets `{group}`, whose own option is read later and would overwrite it. "
                f"Move those keys to a file in {FOLDER / 'experiment'}."
            )


# -- What the options declare about themselves, each in its own file.


def declared_strategies(own: bool = True) -> dict[str, AboutStrategy]:
    """Those that declare something, by rank. The user's `own` are in conf/."""
    found = {file.stem: _checked_about(keys, file) for file, keys in _declaring("strategy", own)}
    return dict(sorted(found.items(), key=lambda item: (item[1].rank, item[0])))


def about_strategy(name: str) -> AboutStrategy:
    """By the name that a run has stored."""
    file = option_files()["strategy"].get(name)
    if file and ABOUT in (keys := _keys(file)):
        return _checked_about(keys, file)
    return AboutStrategy()


def is_inference(block: Mapping[Any, Any]) -> bool:
    """Of the method in a `strategy` block, which may build on one that says so."""
    return any(
        _checked_about(keys, file).inference
        for file, keys in _declaring("strategy", own=True)
        if isinstance(keys[ABOUT], dict) and "inference" in keys[ABOUT]
        if _identity(block) & (_identity(keys) | {file.stem})
    )


def _identity(block: Mapping[Any, Any]) -> set[str]:
    """Its name, and the class of its server."""
    return {str(block[key]) for key in ("name", "_target_") if key in block}


def from_data(target: object) -> list[str]:
    """The keys that the model with this `_target_` takes from the data."""
    return [
        key
        for file, keys in _declaring("model", own=True)
        if keys.get("_target_") == target
        for key in _checked_about(keys, file).from_data
    ]


def _declaring(group: str, own: bool) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in option_files(own)[group].values():
        if ABOUT in (keys := _keys(file)):
            yield file, keys


def _keys(file: Path) -> dict[str, Any]:
    # A file that declares nothing isn't parsed, so a fault in it stops only its own runs.
    declares = file.is_file() and ABOUT.encode() in file.read_bytes()
    return group_keys(file) if declares else {}
