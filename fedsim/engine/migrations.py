"""All that is known of what earlier releases stored."""

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.schema import Schema


def refuse_miscoded(state: Arrays, schema: Schema, strategy: dict[str, object]) -> None:
    """Version 0.2 gave some formulas too few columns, so their fits can't go on."""
    if strategy.get("name") == "mixed" and "to_u" in state:
        inputs = len(state["to_u"]) - 2
    elif strategy.get("name") == "glm" and "point" in state and not schema.has_intercept:
        inputs = len(state["point"]) - 1
    else:
        return
    if inputs != schema.inputs:
        raise InputError(
            "An earlier release began this run, and left a column out of its formula's model. "
            "Start a new run, which fits the model that the formula asks for."
        )
