"""The columns of a mixed model, as combinations of the encoded ones, a column of ones, and y.

The fit doesn't depend on which combinations span X and Z. Orthonormal ones keep its digits, and
make one set of starts suit all data.
"""

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema
from fedsim.stats.moments import COLLINEAR


def all_terms(schema: Schema) -> list[str]:
    return ["intercept", *schema.terms]


def fixed_terms(schema: Schema) -> list[str]:
    return all_terms(schema)[0 if schema.has_intercept else 1 : schema.fixed_inputs + 1]


def random_terms(schema: Schema) -> list[str]:
    return schema.random_terms or ["intercept"]


def design(schema: Schema, moments: np.ndarray) -> Arrays:
    """`to_z` and `to_u`; `start`, the least-squares fit, which U's y is the residual of; and
    `kept`, the terms that aren't collinear with earlier ones."""
    moments = moments / moments[-2, -2]
    columns = np.eye(len(moments))[:, np.r_[schema.inputs, : schema.inputs]]  # as `all_terms`
    to_x, kept = _orthonormal(columns * np.isin(all_terms(schema), fixed_terms(schema)), moments)
    start = to_x @ (to_x.T @ moments[:, -1])
    residual = np.eye(len(moments))[-1] - start
    if residual @ moments @ residual <= 1e-14 * moments[-1, -1]:
        raise InputError(
            f"The columns give {schema.target} exactly, which leaves no variance to divide between "
            "clients and rows. Leave out any column that is made from it, or use strategy=glm."
        )

    random = random_terms(schema)
    if "intercept" not in random:  # then a slope turns about the user's zero, not about the mean
        columns[-2, 1:] = -schema.to_user_units()[1][:-1] / schema.target_scale
    to_z, apart = _orthonormal(columns[:, [all_terms(schema).index(t) for t in random]], moments)
    if not apart.all():
        raise InputError(
            "These random terms are constant, or collinear with the others: "
            f"{listed(np.array(random)[~apart])}. Put fewer terms before the bar."
        )
    to_u = np.column_stack([to_x, residual])
    return {"to_z": to_z, "to_u": to_u, "start": start[:-1], "kept": kept}


def _orthonormal(columns: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Gram–Schmidt. Also gives which columns add something to those before them."""
    basis, kept = np.zeros_like(columns), np.zeros(columns.shape[1], bool)
    for number, column in enumerate(columns.T):
        rest = column
        for _ in range(2):  # the second pass takes out the rounding of the first
            rest = rest - basis @ (moments @ rest @ basis)
        square = rest @ moments @ rest
        kept[number] = square > COLLINEAR * max(column @ moments @ column, 1e-9)
        if kept[number]:
            basis[:, number] = rest / np.sqrt(square)
    return basis[:, kept], kept
