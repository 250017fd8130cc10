"""Words that look like values and may be names, such as 250.10, 1e5 or `no`.

Hydra and YAML settle that by the word's look, before its key's type is known. So a word that its
value wouldn't spell again is replaced by a mark that holds both, and the declared type picks one.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel

# It is an interpolation, so that Hydra's own keys, such as a job's folder, can refer to the value.
MARK = re.compile(r"\$\{fedsim\.written:_([\w.+:-]+),([\w.+-]+)\}")
OmegaConf.register_new_resolver("fedsim.written", lambda _text, value: value, replace=True)
MAY_BE_A_VALUE = re.compile(r"[+-]?\.?(\d[\w.+:-]*|inf|nan)|yes|no|on|off|true|false|null", re.I)


def mark(text: str, value: object) -> str | None:
    """None where no spelling would be lost."""
    if isinstance(value, str) or (type(value) in (int, float) and str(value) == text):
        return None
    return f"${{fedsim.written:_{text},{json.dumps(value)}}}"


def marked_yaml(text: str) -> str:
    pieces, end, before = [], 0, None
    for token in yaml.scan(text):
        is_plain = isinstance(token, yaml.ScalarToken) and token.plain
        if is_plain and not isinstance(before, yaml.TagToken):
            is_unset = token.value == "null" and isinstance(before, yaml.ValueToken)
            if not is_unset and (found := _yaml_mark(token.value)):
                pieces += [text[end : token.start_mark.index], f"'{found}'"]
                end = token.end_mark.index
        before = token
    return "".join([*pieces, text[end:]])


@lru_cache(maxsize=1024)
def _yaml_mark(text: str) -> str | None:
    if not (text.isascii() and MAY_BE_A_VALUE.fullmatch(text)) or text.endswith(":"):
        return None
    return mark(text, OmegaConf.create(f"- {text}")[0])


def has_marks(tree: Any) -> bool:
    return MARK.search(str(tree)) is not None


def as_typed(tree: Any) -> Any:
    """With each mark's text, whatever the type."""
    return _each(tree, lambda found: found[1])


def _each(tree: Any, choose: Callable[[re.Match[str]], Any]) -> Any:
    if isinstance(tree, dict):
        return {_each(key, choose): _each(value, choose) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_each(item, choose) for item in tree]
    found = MARK.fullmatch(tree) if isinstance(tree, str) else None
    return choose(found) if found else tree


def settled(tree: Any, kind: Any = Any) -> Any:
    """Without marks. `kind` is the declared type, or a mapping from the tree's keys to types."""
    if kind is Any or not has_marks(tree):
        return _each(tree, lambda found: json.loads(found[2]))
    if isinstance(tree, dict):
        keys, kinds, other = _entries(kind)
        named = {settled(key, keys): value for key, value in tree.items()}
        return {key: settled(value, kinds.get(key, other)) for key, value in named.items()}
    if isinstance(tree, list):
        return [settled(item, _item(kind)) for item in tree]
    text, value = as_typed(tree), settled(tree)
    return text if takes_text(kind, text, value) else value


def takes_text(kind: Any, text: str, value: object) -> bool:
    """Whether a key of that type takes a word's text, as it has no place for the word's value."""
    options = list(_options(kind))
    numbers = (int, float) if type(value) in (int, float) else ()
    if any(option in (Any, type(value), *numbers) for option in options):
        return False
    for option in options:
        if get_origin(option) is Literal and text in get_args(option):
            return True
        if isinstance(option, type) and issubclass(option, str | PurePath):
            return True
    return _item(kind) is not Any and takes_text(_item(kind), text, value)  # a list of one


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can resolve
        return inspect.signature(target).parameters


def fields(target: Callable[..., Any]) -> dict[str, Any]:
    """The types of its parameters."""
    return {n: p.annotation for n, p in parameters(target).items() if p.annotation is not p.empty}


def _options(kind: Any) -> Iterator[Any]:
    if get_origin(kind) is Annotated:
        yield from _options(get_args(kind)[0])
    elif get_origin(kind) in (Union, UnionType):
        for option in get_args(kind):
            yield from _options(option)
    else:
        yield NoneType if kind is None else kind


def _item(kind: Any) -> Any:
    for option in _options(kind):
        items = [item for item in get_args(option) if item is not ...]
        if isinstance(get_origin(option), type) and items and not _is_mapping(option):
            return items[0] if all(item == items[0] for item in items) else Any
    return Any


def _entries(kind: Any) -> tuple[Any, Mapping[str, Any], Any]:
    """The type of a mapping's keys, those of some of its values, and that of the others."""
    for option in _options(kind):
        if isinstance(option, Mapping):
            return str, option, Any
        if _is_mapping(option) and len(get_args(option)) == 2:
            return get_args(option)[0], {}, get_args(option)[1]
        if isinstance(option, type) and (is_dataclass(option) or issubclass(option, BaseModel)):
            return str, fields(option), Any
    return Any, {}, Any


def _is_mapping(kind: Any) -> bool:
    return isinstance(origin := get_origin(kind), type) and issubclass(origin, Mapping)
