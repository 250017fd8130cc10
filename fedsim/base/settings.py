"""Typed settings: a config block is checked against the signature of its `_target_`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from fedsim.base import given, renames, written
from fedsim.base.errors import InputError, suggest

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False, strict=True)]
Probability = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False, strict=True)]
Share = Annotated[float, Field(gt=0, le=1, allow_inf_nan=False, strict=True)]
# Hydra reads `data.target=2020` as a number, and `data.features=age` as one name.
Name = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Names = Annotated[list[Name], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]

REQUIRED = "???"

located: set[str] = set()  # the targets that this process has imported
# While a stored config is being built: the values that the user decides in its place.
_decided: ContextVar[dict[str, Any]] = ContextVar("decided")


@contextmanager
def from_storage(download: bool) -> Iterator[None]:
    """A stored config chooses neither where modules are looked for, nor whether to download."""
    token = _decided.set({"data.download": download})
    try:
        yield
    finally:
        _decided.reset(token)


def allow_imports(workdir: str) -> None:
    """Let a `_target_` name a module in the folder where the run began, or in the present one."""
    if _decided.get(None) is None:
        sys.path += [folder for folder in (workdir, str(Path.cwd())) if folder not in sys.path]


def locate(target: object, key: str) -> Any:
    """Import the class or function that `target` names."""
    if (code := given.code_named(str(target))) is not None:
        located.add(str(target))
        return code
    module, _, name = renames.current(str(target)).rpartition(".")
    if not module:
        raise InputError(f"{key}={target} must have the form module.Name.")
    try:
        found = importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"{key}={target} can't be imported: {error}. "
            "Your own modules are looked for in the working folder."
        ) from error
    if not hasattr(found, name):
        public = [n for n, entry in vars(found).items() if callable(entry) and n[0] != "_"]
        raise InputError(f"{key}: {module} has no {name}. {suggest(name, public)}")
    located.add(str(target))
    return getattr(found, name)


def arguments(
    group: str,
    block: Mapping[str, Any],
    *targets: Callable[..., Any],
    supplied: Collection[str] = (),
) -> list[dict[str, Any]]:
    """For each target, the checked values of those keys of `block` that it declares.

    `supplied` names the parameters that the caller will pass itself.
    """
    values = {key: value for key, value in block.items() if key != "_target_"}
    declared = [_parameters(target, values) for target in targets]
    known = [p.name for parameters in declared for p in parameters if p.name not in supplied]
    for key in values:
        if key not in known:
            raise InputError(unknown_key(group, key, known))
    return [
        {
            p.name: _value(group, p, values.get(p.name, REQUIRED))
            for p in parameters
            if p.name in values or (p.default is p.empty and p.name not in supplied)
        }
        for parameters in declared
    ]


def build(group: str, block: Mapping[str, Any]) -> Any:
    """The object that a config block describes."""
    target = locate(block.get("_target_"), f"{group}._target_")
    return target(**arguments(group, block, target)[0])


def unknown_key(group: str, key: str, known: list[str]) -> str:
    hint = suggest(_full(group, key), [_full(group, name) for name in known])
    return f"There is no setting {_full(group, key)}. {hint}"


def _full(group: str, key: str) -> str:
    return f"{group}.{key}" if group else key


def _parameters(target: Callable[..., Any], keys: Iterable[str]) -> list[inspect.Parameter]:
    """The named parameters of `target`, with its **kwargs standing for all other `keys`."""
    every = written.parameters(target)
    named = [p for p in every.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if any(p.kind is p.VAR_KEYWORD for p in every.values()):
        others = [key for key in keys if key not in every and key.isidentifier()]
        named += [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in others]
    return named


def _value(group: str, parameter: inspect.Parameter, value: Any) -> Any:
    key = _full(group, parameter.name)
    value = _decided.get({}).get(key, value)
    if value == REQUIRED:
        raise InputError(f"{key} has no value. Add {key}=... to the command.")
    if parameter.annotation is parameter.empty:
        return value
    if type(value) in (int, float) and written.takes_text(parameter.annotation, str(value), value):
        value = str(value)  # as in data.path=2024
    elif value is None and parameter.annotation == Name:
        value = "null"
    try:
        checked = _adapter(parameter.annotation).validate_python(value)
    except pydantic.PydanticUserError:  # a type that no config could spell
        return value
    except pydantic.ValidationError as error:
        if isinstance(value, dict) and (known := getattr(parameter.annotation, "model_fields", ())):
            for name in value.keys() - known:
                raise InputError(unknown_key(key, str(name), list(known))) from None
        raise _invalid(key, value, error.errors()) from None
    return checked.expanduser().absolute() if isinstance(checked, Path) else checked


def _invalid(key: str, value: Any, errors: list[Any]) -> InputError:
    """Of a mapping, only the first wrong entry is shown. Each form that it may take has errors."""
    entry = errors[0]["loc"][:1]
    if isinstance(value, dict) and entry and entry[0] in value:
        key, value = f"{key}.{entry[0]}", value[entry[0]]
        errors = [error for error in errors if error["loc"][:1] == entry]

    def reason(error: Any) -> str:
        if error["type"] not in ("missing", "extra_forbidden"):
            return error["msg"].split(" should ", 1)[-1]
        form = [each for each in errors if each["loc"][:-1] == error["loc"][:-1]]
        if lacking := [each["loc"][-1] for each in form if each["type"] == "missing"]:
            return f"have {' and '.join(lacking)}"
        return f"have no {error['loc'][-1]}"

    reasons = dict.fromkeys(map(reason, errors))
    return InputError(f"{key}={value} is not valid: it should {' or '.join(reasons)}.")


def _adapter(annotation: Any) -> pydantic.TypeAdapter:
    try:
        hash(annotation)
    except TypeError:
        return pydantic.TypeAdapter(annotation)
    return _kept_adapter(annotation, id(annotation))


@lru_cache(maxsize=1024)
def _kept_adapter(annotation: Any, identity: int) -> pydantic.TypeAdapter:
    """`identity` is here as unions are equal in any order, which bears on what they convert."""
    return pydantic.TypeAdapter(annotation)
