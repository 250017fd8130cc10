"""LIBSVM's text format: a label, then INDEX:VALUE for each feature that isn't zero."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.arrays import common
from fedsim.data.files import no_such_file, read_text
from fedsim.data.source import Source
from fedsim.data.tables.target import TaskName


class Row(NamedTuple):
    line: int
    label: float  # NaN if the line has none
    indices: np.ndarray
    values: np.ndarray


@dataclass(kw_only=True)
class Libsvm(common.ArrayReader):
    """The keys are explained in conf/data/libsvm.yaml."""

    path: Path
    test_path: Path | None
    task: TaskName

    def load(self) -> Source:
        parts = self._parts()
        rows = [row for part in parts for row in part]
        y, warnings = common.as_labels(_labels(rows), self.task, self.path)
        return Source(
            x=_dense(self.path, rows, _indices(self.path, rows)),
            y=y,
            is_test=common.mark_test([len(part) for part in parts]),
            warnings=warnings,
        )

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        # The format leaves out zeros, so only the training files tell how wide a row is.
        indices = _indices(self.path, [row for part in self._parts() for row in part])
        rows = _read(path, "FILE", labelled=False)
        labels = _labels(rows)
        y = labels if np.isnan(labels).any() else common.as_labels(labels, self.task, path)[0]
        return Source(x=_dense(path, rows, indices), y=y)

    def _parts(self) -> list[list[Row]]:
        paths = {"data.path": self.path, "data.test_path": self.test_path}
        return [_read(path, key, labelled=True) for key, path in paths.items() if path]


def _read(path: Path, key: str, labelled: bool) -> list[Row]:
    if not path.is_file():
        raise no_such_file(path, key)
    rows = []
    for line, text in enumerate(read_text(path).split("\n"), 1):
        fields = text.partition("#")[0].replace("−", "-").split()
        if fields:
            rows.append(_row(f"{path}, line {line}", line, fields, labelled))
    if not rows:
        raise InputError(f"{path} has no rows. Check {key}.")
    return rows


def _row(place: str, line: int, fields: list[str], labelled: bool) -> Row:
    label = math.nan
    features: dict[int, float] = {}
    for position, field in enumerate(fields):
        index, colon, text = field.rpartition(":")
        is_label = position == 0 and (labelled or not colon)
        if index == "qid" and not is_label:
            continue
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        is_well_formed = not colon if is_label else index.isdecimal() and len(index) < 16
        if not is_well_formed or not math.isfinite(value):
            expected = "a label" if is_label else "INDEX:VALUE"
            raise InputError(
                f"{place}, field {position + 1}: {field[:40]!r} is not {expected} with a finite "
                "number. Write lines such as: -1 3:0.5 7:2"
            )
        if is_label:
            label = value
        elif int(index) in features:
            raise InputError(f"{place}: feature {index} is given twice. Remove one.")
        else:
            features[int(index)] = value
    return Row(line, label, np.array([*features], np.int64), np.array([*features.values()]))


def _labels(rows: list[Row]) -> np.ndarray:
    """Text has no types, so labels that are all whole count as integers."""
    labels = np.array([row.label for row in rows])
    is_whole = (labels % 1 == 0).all() and np.abs(labels).max() < 2**53
    return labels.astype(np.int64) if is_whole else labels


def _indices(path: Path, rows: list[Row]) -> range:
    """They count from 1, unless a 0 occurs."""
    used = np.concatenate([row.indices for row in rows])
    if not len(used):
        raise InputError(f"{path} has labels but no INDEX:VALUE. Check data.path and data=.")
    return range(min(int(used.min()), 1), int(used.max()) + 1)


def _dense(path: Path, rows: list[Row], indices: range) -> np.ndarray:
    fix = "Rows are stored in full, zeros too: keep fewer rows or features."
    limits.check_size(path, len(rows) * len(indices), "cells", limits.CELLS, fix)
    x = np.zeros((len(rows), len(indices)))
    for dense, row in zip(x, rows, strict=True):
        unknown = row.indices[(row.indices < indices.start) | (row.indices >= indices.stop)]
        if len(unknown):
            raise InputError(
                f"{path}, line {row.line}: the model has no feature {unknown[0]}. "
                f"Keep to features {indices.start} to {indices.stop - 1}."
            )
        dense[row.indices - indices.start] = row.values
    return x
