"""Typed settings: a config block is checked against the signature of its `_target_`."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from fedsim.errors import InputError, suggest

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False, strict=True)]
# Hydra reads `data.target=2020` as a number, and `data.features=age` as one name.
Name = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Names = Annotated[list[Name], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]

REQUIRED = "???"


def locate(target: object, key: str) -> Any:
    """Import the class or function that `target` names."""
    module, _, name = str(target).rpartition(".")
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
        public = [entry for entry in dir(found) if not entry.startswith("_")]
        raise InputError(f"{key}: {module} has no {name}. {suggest(name, public)}")
    return getattr(found, name)


def arguments(
    group: str, block: Mapping[str, Any], *targets: Callable[..., Any]
) -> list[dict[str, Any]]:
    """For each target, the checked values of those keys of `block` that it declares."""
    signatures = [inspect.signature(target, eval_str=True).parameters for target in targets]
    values = {key: value for key, value in block.items() if key != "_target_"}
    known = [name for signature in signatures for name in signature]
    for key in values:
        if key not in known:
            raise InputError(unknown_key(group, key, known))
    return [
        {name: _value(group, parameter, values) for name, parameter in signature.items()}
        for signature in signatures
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


def _value(group: str, parameter: inspect.Parameter, values: Mapping[str, Any]) -> Any:
    key = _full(group, parameter.name)
    value = values.get(parameter.name, parameter.default)
    if value is parameter.empty or value == REQUIRED:
        raise InputError(f"{key} has no value. Add {key}=... to the command.")
    if parameter.annotation is parameter.empty:
        return value
    try:
        return pydantic.TypeAdapter(parameter.annotation).validate_python(value)
    except pydantic.ValidationError as error:
        reasons = dict.fromkeys(e["msg"].removeprefix("Input should ") for e in error.errors())
        raise InputError(f"{key}={value} is not valid: it should {' or '.join(reasons)}.") from None
