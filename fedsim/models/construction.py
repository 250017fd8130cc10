"""Building a user's module, and fitting the encoding of the rows to it."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from fedsim.base.errors import InputError
from fedsim.base.settings import locate
from fedsim.data.schema import Schema
from fedsim.models.model import SUPPLIED, SUPPLIED_IF_NEEDED
from fedsim.models.objective import Head
from fedsim.models.probing import Inputs


def construct(target: str, arguments: dict[str, Any], schema: Schema) -> nn.Module:
    known = {
        "input_shape": tuple(schema.shape),
        "inputs": schema.inputs,
        "outputs": schema.given_outputs or schema.outputs,
        "target_shape": schema.task.shape,
        "classes": schema.classes and len(schema.classes),
        "vocabulary": schema.vocabulary,
    }
    given = {name: known[name] for name in _supplied(target, arguments)}
    if given.get("vocabulary", 1) is None:
        raise InputError(
            f"{target} takes token ids, but the inputs aren't whole numbers from 0, or "
            "data.public or a site's min_cell hides how many ids there are. Give token data, or "
            "set model.vocabulary."
        )
    module = locate(target, "model._target_")(**given, **arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"model._target_={target} must give a torch.nn.Module.")
    return module


def fitted_schema(
    schema: Schema, target: str, arguments: dict[str, Any], inputs: Inputs, head: Head | None
) -> Schema:
    if inputs.are_tokens:
        schema = _unscaled(schema, target, inputs)
    if "vocabulary" not in _supplied(target, arguments):
        schema = replace(schema, vocabulary=None)
    if head and schema.classes and head.width > len(schema.classes):
        schema = _widened(schema, head.width)
    return schema


def _supplied(target: str, arguments: dict[str, Any]) -> list[str]:
    declared = inspect.signature(locate(target, "model._target_")).parameters
    needed = [n for n, p in declared.items() if p.default is p.empty and n not in arguments]
    return [n for n in SUPPLIED if n in declared] + [n for n in SUPPLIED_IF_NEEDED if n in needed]


def _unscaled(schema: Schema, target: str, inputs: Inputs) -> Schema:
    if schema.vocabulary is None:
        if schema.is_scaled:
            raise InputError(
                f"{target} takes its inputs as token ids, which scaling would change. "
                "Use data.scale=none."
            )
        return schema
    if inputs.tables and schema.vocabulary > max(inputs.tables):
        raise InputError(
            f"The inputs have ids up to {schema.vocabulary - 1:,}, but the embedding of {target} "
            f"has {max(inputs.tables):,} rows. A constructor that declares `vocabulary` is given "
            "the number that it needs."
        )
    return replace(schema, center=[0.0], scale=[1.0], unit_rows=False)


def _widened(schema: Schema, width: int) -> Schema:
    """A class for each output. Labels that number the outputs do so, as they would in torch."""
    assert schema.classes is not None and schema.class_shares is not None
    shares = dict(zip(schema.classes, schema.class_shares, strict=True))
    classes = [str(number) for number in range(width)]
    if not shares.keys() <= set(classes):
        classes = [*shares, *(f"unseen {number + 1}" for number in range(width - len(shares)))]
    return replace(
        schema,
        classes=classes,
        class_shares=[shares.get(name, 0.0) for name in classes],
        given_outputs=schema.given_outputs or schema.outputs,
    )
