"""From KEY=VALUE words to a config tree, through Hydra."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedsim.base import written
from fedsim.base.errors import InputError, suggest
from fedsim.base.renames import in_current_names
from fedsim.config import implied, options, written_words
from fedsim.config.options import ABOUT, ABOUT_KINDS, misplaced_about, option_files
from fedsim.config.written_words import quoted

Settings = dict[str, str]  # values as they are typed, by key

EDITION = 2  # of the defaults; see migrations.py
FORMULAS = r"data\.(?:formula|where)|strategy\.(?:against|contrast)"
UNQUOTED = re.compile(rf"(\+*(?:{FORMULAS}))=(?!null$|[\"'\[])(.*)", re.DOTALL)
AT_HOME = re.compile(r"(\+*[\w.]+)=(~/[^,]*)")  # a shell leaves this ~ as it is
BY_COLUMN = re.compile(
    r"(\+*data\.(?:na_values|(public))\.)([^=]+?)((?(2)(?:\.(?:low|high|center|scale))?)=.*)",
    re.DOTALL,
)
PLAIN_VALUE = re.compile(r"\+\+[\w.-]+=")
# Hydra's own config groups, which only a sweep uses.
SWEEP_GROUPS = (
    "output",
    "launcher",
    "sweeper",
    "help",
    "hydra_help",
    "hydra_logging",
    "job_logging",
)


def compose(words: Sequence[str]) -> dict[str, Any]:
    prepared = prepare(words)
    for word in words:
        if parse(word).is_sweep_override():
            key, _, several = word.lstrip("+").partition("=")
            raise InputError(
                f"{key}={several} names several values. Add -m to run each in turn, "
                f"or write {shlex.quote(f'{key}=[{several}]')} for a list."
            )
    # Hydra takes a tenth of a second over the files, and then sets values just as is done here.
    in_order = any(word.startswith("~") for word in prepared)
    values = [] if in_order else [word for word in prepared if PLAIN_VALUE.match(word)]
    texts = tuple((f, f.read_bytes()) for f in options.FOLDER.rglob("*.yaml") if f.is_file())
    with own_hydra():
        config = deepcopy(_from_files(tuple(w for w in prepared if w not in values), texts))
        for override in map(parse, values):
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
        return resolve(config, words)


@lru_cache(maxsize=512)
def _from_files(words: tuple[str, ...], own_texts: object) -> DictConfig:
    """`own_texts` is here so that an edit to one is seen."""
    words += tuple(f"~hydra/{group}" for group in SWEEP_GROUPS)  # a third of the time
    with hydra.initialize_config_module("fedsim.conf", version_base="1.3"):
        return hydra.compose("config", list(words))


def resolve(config: DictConfig, words: Sequence[str] = ()) -> dict[str, Any]:
    """What those words composed, as plain values, with the defaults that they imply.

    Keys that nothing would read are refused here, as stored runs have some.
    """
    if written.has_marks(raw := OmegaConf.to_container(config)):
        config = OmegaConf.create(written_words.settled(cast(dict[str, Any], raw)))
    implied.fill_in(config, keys_given(words))
    tree = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    for group in ABOUT_KINDS:
        if isinstance(tree.get(group), dict):
            tree[group].pop(ABOUT, None)  # it is no setting, so it is never stored
    if tree.get("experiment"):
        raise InputError(
            "Settings under `experiment` have no effect. Put an experiment's keys at the top "
            "level of its file, under no header or `# @package _global_`."
        )
    client = tree["strategy"].get("client") if isinstance(tree.get("strategy"), dict) else None
    if isinstance(client, dict) and (idle := client.keys() - {"_target_"}):
        key = idle.pop()
        raise InputError(f"strategy.client.{key} has no effect. Set it as strategy.{key}.")
    if isinstance(tree.get("data"), dict):
        _name_columns(tree["data"])
        _read_in_files(tree["data"])
    if tree.setdefault("edition", EDITION) != EDITION:
        raise InputError("`edition` is what a stored run says of its age. Leave it out.")
    return tree


def _name_columns(data: dict[str, Any]) -> None:
    for key in ("na_values", "public"):
        if isinstance(entries := data.get(key), dict):
            data[key] = {
                written_words.from_keys(name) if isinstance(name, str) else name: entry
                for name, entry in entries.items()
            }


def _read_in_files(data: dict[str, Any]) -> None:
    """A file's contents replace its name, so that they are stored, and reach sites."""
    if isinstance(data.get("public"), str):
        from fedsim.data.public import read_public_file  # it loads pandas

        data["public"] = read_public_file(data["public"])
    if isinstance(data.get("weights"), str):
        from fedsim.config.propensity import weights_named

        data["weights"] = weights_named(data["weights"])


def keys_given(words: Sequence[str]) -> set[str]:
    """Those that the words set, themselves or through an experiment or a file of the user's."""
    return options.keys_given({parse(word).key_or_group: _as_typed(word) for word in words})


def text_of(word: str) -> str:
    """A word's one value as text, without its quotes."""
    return str(_as_typed(word))


def _as_typed(word: str) -> Any:
    return written.as_typed(parse(_marked(word)).value())


def choices(word: str) -> list[str]:
    """Each value that a word names, as it would be typed alone."""
    override, value = parse(word), word.partition("=")[2]
    if override.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
        return written_words.choices(value)
    return list(override.sweep_string_iterator()) if override.is_sweep_override() else [value]


def _marked(word: str) -> str:
    return written_words.marked(_readable(word))


@contextmanager
def own_hydra() -> Iterator[None]:
    """Set aside the caller's Hydra, if there is one, and put Hydra's errors in our words."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    except MissingConfigException as error:
        raise InputError(_no_option(error)) from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        if "DictConfig with ListConfig" in str(error) and (key := getattr(error, "full_key", "")):
            raise InputError(f"{key} takes no list. Write {key}.NAME=[...] for each.") from None
        raise InputError(f"The config can't be put together: {error}") from None
    finally:
        GlobalHydra.instance().hydra = callers


def _no_option(error: MissingConfigException) -> str:
    group, _, name = str(error.missing_cfg_file).partition("/")
    if group not in option_files():
        group, _, name = str(error.missing_cfg_file).rpartition("/")
    hint = suggest(name, option_files().get(group, error.options or []))
    if (file := options.FOLDER / group / f"{name.removesuffix('.yml')}.yml").is_file():
        hint = f"Rename {file} to {file.stem}.yaml, and give {group}={file.stem}."
    elif group == "model" and "." in name:
        hint = f"For a module of your own, use model._target_={name}."
    elif group == "data" and ("." in name or "/" in name):
        hint = "For a table of your own, use data=csv data.path=FILE."
    elif group == "data" and not hint.endswith("?"):
        hint += " data=csv also reads Excel, parquet, Stata, SPSS and SAS."
    elif (group, name) == ("hydra/sweeper", "optuna"):
        hint = "Install it with `pip install hydra-optuna-sweeper`."
    return f"There is no {group}={name}. {hint}"


def prepare(words: Sequence[str], sweep: bool = False) -> list[str]:
    """The words as Hydra should see them.

    Every value may add a key, so that nobody needs a `+`. Unknown keys are refused later,
    against the typed settings, which can name the nearest valid one.
    """
    refuse_unparsable(words, "run")
    options.refuse_unread(callers_config=GlobalHydra.instance().is_initialized())
    groups = option_files()
    prepared = []
    places: Any = []
    for word in map(_readable, words):
        key = parse(word).key_or_group
        if key == "hydra.searchpath":
            places = parse(word).value()
            continue
        options.refuse_idle_hydra(key, sweep)
        if ABOUT in key.split("."):
            raise misplaced_about(word)
        if key.partition(".")[0] == "compare" and not word.startswith("~"):
            raise InputError(f"{key} has no effect as a word. Use `fedsim compare KEY=VALUE`.")
        if key in groups:
            prepared.append(written_words.marked(word, is_option=True).lstrip("+"))
        elif word.startswith("~") or key.startswith(("hydra.", "hydra/")):
            prepared.append(word)
        else:
            prepared.append("++" + _marked(word).lstrip("+"))
    if not isinstance(places, list):
        raise InputError("hydra.searchpath takes a list, as in 'hydra.searchpath=[file://PATH]'.")
    if options.FOLDER.is_dir():
        places = [options.FOLDER, *places]
    if places:
        places = [options.search_path(str(place), sweep) for place in places]
        prepared.append(f"hydra.searchpath=[{','.join(map(quoted, places))}]")
    return prepared


def _readable(word: str) -> str:
    """Hydra would take the signs in a formula, a path or a column's name for its own."""
    if match := BY_COLUMN.fullmatch(word):
        return match[1] + written_words.as_key(match[3]) + match[4]
    match = UNQUOTED.fullmatch(word) or AT_HOME.fullmatch(word)
    return f"{match[1]}={quoted(match[2])}" if match else word


@lru_cache(maxsize=4096)
def parse(word: str) -> Override:
    return _parser().parse_overrides([_readable(word)])[0]


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse_values(
    words: Sequence[str], allowed: Sequence[str], command: Sequence[str], tree: dict[str, Any]
) -> dict[str, Any]:
    """KEY=VALUE words as a dict, where only a few keys of that config may change."""
    refuse_unparsable(words, *command)
    for word in words:
        if parse(word).key_or_group not in allowed or word.startswith("~"):
            plain = " and ".join(key for key in allowed if "." not in key)
            others = ", ".join(key for key in allowed if "." in key)
            rest = f", as well as {others}" if others else ""
            raise InputError(f"{word} can't be set here. Only {plain} can change{rest}.")
        if parse(word).is_sweep_override():
            raise InputError(f"{word} names several values. Give one, in quotes if it has a comma.")
    values = {each.key_or_group: each.value() for each in map(parse, map(_marked, words))}
    return {key: written.settled(v, written_words.kind_of(tree, key)) for key, v in values.items()}


def set_in_own_files(words: Sequence[str]) -> dict[str, Any]:
    """For a command with defaults of its own, which must not overwrite the user's files."""
    found: dict[str, Any] = {}
    for word in words:
        if not parse(word).is_sweep_override():
            found |= options.set_by(parse(word).key_or_group, text_of(word))
    return written.as_typed(found)


def refuse_unparsable(words: Sequence[str], *verb: str) -> None:
    bad = [word for word in words if not _parses(word)]
    if not bad:
        return
    if bad[0].endswith(","):
        raise InputError(f"{bad[0]} ends with a comma. Leave no space after a comma.")
    mended = [_mended(word) if word in bad else word for word in words]
    if all(map(_parses, mended)):
        command = shlex.join(["fedsim", *verb, *mended])
        raise InputError(f"Hydra can't read {bad[0]} without quotes. Use:\n  {command}")
    fix = "Write, for example, data=csv data.path=table.csv, with no spaces around the = sign."
    if any(map(UNQUOTED.match, words[: list(words).index(bad[0])])):
        fix = "Put a formula that has spaces in quotes, as in 'data.formula=y ~ age + sex'."
    raise InputError(f"{bad[0]} is not of the form KEY=VALUE. {fix}")


def _parses(word: str) -> bool:
    try:
        parse(word)
    except HydraException:
        return False
    return True


def _mended(word: str) -> str:
    key, equals, value = word.partition("=")
    if not equals:
        return word
    if value.startswith("[") and value.endswith("]"):
        items = [item.strip() for item in value[1:-1].split(",")]
        items = [item if _parses(f"key=[{item}]") else quoted(item) for item in items]
        return f"{key}=[{','.join(items)}]"
    return word if _parses(f"key={value}") else f"{key}={quoted(value)}"


def as_words(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


# -- The example that `fedsim run` gives with no words: countries' life expectancy by year.
#
# Countries lie on a continuum, so BIC takes as many groups as it is offered. The example therefore
# states a number. Any other question, even of the same table, leaves the choice to BIC.

GROUPS = 4
QUESTION: dict[str, dict[str, Any]] = {
    "data": {
        "_target_": "fedsim.data.tables.reader.Gapminder",
        "client": "country",
        "target": "lifeExp",
        "features": ["year"],
    },
    "partition": {"_target_": "fedsim.data.partition.Natural"},
    "strategy": {"_target_": "fedsim.strategies.em.fedem.FedEm", "components": "auto"},
}


def with_stated_groups(tree: dict[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """The tree that those words gave, with the example's groups unless the words choose any."""
    current = in_current_names(tree)
    is_example = all(
        isinstance(current.get(group), dict) and values.items() <= current[group].items()
        for group, values in QUESTION.items()
    )
    if not is_example:
        return tree
    given = {parse(word).key_or_group for word in words}
    given |= set_in_own_files(words).keys()
    if given & {"strategy.components", "strategy.max_components"}:
        return tree
    return tree | {"strategy": tree["strategy"] | {"components": GROUPS}}
