"""Whether a table's columns, alone or together, single out fewer than `least` rows."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data.formula.terms import Formula
from fedsim.data.spelling import spell

Column: TypeAlias = np.ndarray | pd.Categorical
Term: TypeAlias = dict[str, list[Column]]  # by variable; a spline has several columns

CONCENTRATED = 0.99  # of a column's squares, or more, in a few rows
ISOLATED = 0.999  # a leverage from which a fit all but passes through the row


class RowsRefusal(InputError):
    """A refusal that depends on the rows, and so is an answer too."""


def are_few(counts: Any, least: int) -> bool:
    counts = np.asarray(counts)
    return bool(np.any((counts > 0) & (counts < least)))


def singles_out(values: Column, least: int) -> bool:
    """A level or the missing cells do; of numbers, the known ones or those unlike the rest."""
    if isinstance(values, pd.Categorical):
        return are_few(np.bincount(values.codes.astype(np.int64) + 1), least)
    known = values[~np.isnan(values)].astype(float)
    if len(known) < least:
        return len(known) > 0
    counts = np.unique(known, return_counts=True)[1]
    if counts.max() > 1 and are_few(np.array([len(known), len(values)]) - counts.max(), least):
        return True
    return is_concentrated(known, least)


def is_concentrated(known: np.ndarray, least: int) -> bool:
    if len(known) < 4 * least:  # of so few, any few hold most of the spread
        return False
    away = np.sort(np.abs(known - np.median(known)))
    squares = np.square(away / (away[-1] or 1))
    return bool(squares[len(known) - least + 1 :].sum() > CONCENTRATED * squares.sum())


def joined(places: np.ndarray, people: np.ndarray, safe: list[int], least: int) -> np.ndarray:
    """The places of some rows, with none left that has a few people and isn't `safe`."""
    while True:
        counts = pd.Series(people).groupby(places).nunique()
        if not len(few := counts[(counts < least) & ~counts.index.isin(safe)]):
            return places
        place = int(few.idxmin())
        if not (others := sorted({*counts.index, *safe} - {place}, reverse=True)):
            raise RowsRefusal(
                f"A curve would have fewer than {least} events, or so few people without one, "
                "which min_cell in site.yaml forbids. Use fewer groups."
            )
        places = np.where(places == place, min(others, key=lambda n: abs(n - place)), places)


def as_categories(numbers: np.ndarray) -> pd.Categorical:
    codes, values = pd.factorize(numbers, sort=True)
    return pd.Categorical.from_codes(codes, pd.Index([spell(v) for v in values], dtype=str))


def terms_of(formula: Formula | None, columns: dict[str, Any]) -> Iterator[tuple[str, Term]]:
    if formula is None:
        yield from ((name, {name: [values]}) for name, values in columns.items())
        return
    for term in formula.terms:
        parts = {each.name: [columns[name] for name in each.names] for each in term}
        yield ":".join(parts), parts


def interaction_singles_out(term: Term, least: int) -> bool:
    """Every cell of the cross table counts, as those with no coefficient follow from the rest."""
    columns = [column for each in term.values() for column in each]
    if codes := [each for each in map(_codes, columns) if each is not None]:
        known = np.min(codes, axis=0) >= 0
        if are_few(np.unique(_crossed(codes)[known], return_counts=True)[1], least):
            return True
    return any(singles_out(column, least) for column in encoded(term).T)


def width(term: Term) -> int:
    """The most columns that `encoded` gives."""
    factors, numbers = _by_kind(term)
    cells = _crossed([f.codes for f in factors]).max(initial=0) + 1 if factors else 1
    return int(cells) * prod(map(len, numbers))


def encoded(term: Term) -> np.ndarray:
    """A column for each product, with no reference level. NaN is where a factor is missing."""
    factors, numbers = _by_kind(term)
    blocks = [np.column_stack(each).astype(float) for each in numbers]
    if factors:
        codes = [factor.codes for factor in factors]
        cells, known = _crossed(codes), np.min(codes, axis=0) >= 0
        blocks.append(np.where(known[:, None], cells[:, None] == np.unique(cells[known]), np.nan))
    return reduce(
        lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1]),
        blocks,
    )


def basis(blocks: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Orthonormal columns that span an intercept and the blocks, with means for missing cells."""
    x = np.column_stack([np.zeros(rows), *blocks])
    known = ~np.isnan(x)
    x[~known] = 0
    x /= np.maximum(np.abs(x).max(axis=0), 1e-300)
    x = np.where(known, x - x.sum(axis=0) / np.maximum(known.sum(axis=0), 1), 0)
    x[:, 0] = 1
    lengths = np.linalg.norm(x, axis=0)
    varies = lengths > 1e-13 * np.sqrt(rows)  # a constant leaves only the rounding of its mean
    u, spread, _ = np.linalg.svd(x[:, varies] / lengths[varies], full_matrices=False)
    return u[:, spread > 1e-10 * spread[0]]


def isolates(q: np.ndarray, least: int) -> bool:
    """Whether a combination of the orthonormal columns is zero in all but a few rows.

    One of k such rows has a leverage of 1/k or more, which becomes 1 once the others are deleted.
    The search for those is greedy: each time, it deletes the row that raises the leverage most.
    """
    leverage = np.square(q).sum(axis=1)
    suspects = np.flatnonzero(leverage * (least - 1) >= ISOLATED).tolist()
    return any(h >= ISOLATED for row in suspects for h in _rising(q, leverage, row, least - 1))


def _rising(q: np.ndarray, leverage: np.ndarray, row: int, steps: int) -> Iterator[float]:
    """The row's leverage as others are deleted, by rank-one updates of the hat matrix."""
    with_row, free = q @ q[row], 1 - leverage
    updates: list[np.ndarray] = []
    for _ in range(steps):
        yield with_row[row]
        gains = np.where(free > 1e-9, np.square(with_row) / np.maximum(free, 1e-9), 0)
        gains[row] = 0
        if not gains[other := gains.argmax()]:
            return
        update = (q @ q[other] + sum(u * u[other] for u in updates)) / np.sqrt(free[other])
        updates.append(update)
        with_row, free = with_row + update * update[row], free - np.square(update)
        free[other] = 0


def _by_kind(term: Term) -> tuple[list[pd.Categorical], list[list[Any]]]:
    factors = [each[0] for each in term.values() if isinstance(each[0], pd.Categorical)]
    return factors, [each for each in term.values() if not isinstance(each[0], pd.Categorical)]


def _codes(values: Column) -> np.ndarray | None:
    """Of categories or of two numbers, with -1 for a missing cell."""
    if isinstance(values, pd.Categorical):
        return values.codes
    codes, found = pd.factorize(values)
    return codes if len(found) <= 2 else None


def _crossed(codes: Sequence[np.ndarray]) -> np.ndarray:
    cells = np.zeros(len(codes[0]), np.int64)
    for each in codes:
        cells = np.unique(cells * (int(each.max(initial=0)) + 2) + each, return_inverse=True)[1]
    return cells
