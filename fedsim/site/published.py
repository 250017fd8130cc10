"""The one table that a site answers about: its file's listed columns, with some cells blanked."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import loose_key, name_key, spell, tidy, to_number
from fedsim.data.tables import column as cell_column
from fedsim.data.tables.derived import has_dates, read_days
from fedsim.data.tables.reader import Cells
from fedsim.site.settings import Site
from fedsim.site.table import blanking, cells
from fedsim.site.table.cells import Column as Values
from fedsim.site.table.columns import Column

MOST_CELLS = 5 * 10**7


@dataclass(frozen=True)
class Published:
    """All arrays have an entry for each row of the file."""

    converted: pd.DataFrame  # the listed columns and levels, by their published names
    blank: np.ndarray  # of each of its cells, whether it is missing once published
    folds: np.ndarray  # the part that each row is in, where that part is held out
    client: pd.Categorical | None
    persons: np.ndarray | None  # a hash of each row's person
    # Hashes of the cells, by the column's name in the file and the way in which it is converted.
    marks: dict[str, np.ndarray]
    unlisted: dict[str, int]  # by column: the cells whose value is none of its levels
    warnings: list[str]

    @property
    def kept(self) -> np.ndarray:
        """The rows that are published."""
        return np.flatnonzero(~self.blank.all(axis=1))

    @property
    def blanked(self) -> pd.Series:
        """By column: the cells that the file has, and the table hasn't."""
        hidden = (self.converted.notna() & self.blank).sum()
        return hidden + pd.Series(self.unlisted)

    @property
    def blanked_share(self) -> float:
        return self.blanked.sum() / max(1, self.blanked.sum() + np.count_nonzero(~self.blank))

    def table(self, client: str | None, has_noise: bool = False) -> pd.DataFrame:
        """Its index is the rows' numbers. `client` names a column for the clients.

        Which cells are blanked depends on other people's, so a guarantee by noise, which is about
        one person's effect on a sum, needs the table without that.
        """
        table = self.converted if has_noise else self.converted.mask(self.blank)
        rows = table.notna().any(axis=1)
        if client is not None and self.client is not None:
            table = table.assign(**{client: np.asarray(self.client)})
        return table[rows]

    def most_of_a_person(self) -> dict[str, int]:
        """The most rows, and the most clients, that one person has."""
        if self.persons is None:
            return {"example": 1, "client": 1}
        clients = 0 if self.client is None else self.client.codes
        by_person = pd.Series(clients, range(len(self.persons))).groupby(self.persons)
        return {"example": int(by_person.size().max()), "client": int(by_person.nunique().max())}


def publish(site: Site) -> Published | None:
    """Its errors can quote the file, and are for the operator."""
    if not site.publishes:
        return None
    verbatim = [
        name for name, each in site.columns.items() if each.kind == "category" or each.recode
    ]
    file = site.open_file(list(site.columns), verbatim)
    if (size := file.rows * len(site.columns)) > MOST_CELLS:
        raise InputError(
            f"The table would have {size:,} cells, and a site can publish {MOST_CELLS:,}. List "
            "fewer columns."
        )
    values, marks, unlisted, warnings = {}, {}, {}, list[str]()
    for name, column in site.columns.items():
        read, more = converted(file, name, column)
        values[shown := column.rename or name] = listed_only = _listed(read, column)
        unlisted[shown] = int(pd.isna(listed_only).sum() - pd.isna(read).sum())
        how = column.kind, sorted(column.recode.items()), column.multiply, column.add
        marks[f"{name_key(name)} {how}"] = hashes(read)
        warnings += more + _misspelt_levels(name, read, listed_only, column)
    frame, persons = pd.DataFrame(values), person_hashes(file, site.person) if site.person else None
    blank, folds = frame.isna().to_numpy(), np.zeros(file.rows, np.int8)
    if site.min_cell and not site.is_noise_only:
        codes = [
            _codes(values[name], column, site.min_cell)
            for name, column in zip(values, site.columns.values(), strict=True)
        ]
        people = None if persons is None else pd.factorize(persons)[0]
        levels = blanking.Levels(np.column_stack(codes), people, site.min_cell)
        if (blank := blanking.blanked(levels)).all():
            raise InputError(
                f"No row can be published, as all would be among fewer than {site.min_cell} people "
                "with some level. List fewer columns of categories, or merge levels with `recode`."
            )
        seed = site.data.get("split_seed") or 0
        folds = blanking.folds(
            levels, blank, site.held_out_share("test"), site.held_out_share("validation"), seed
        )
    return Published(frame, blank, folds, file.client, persons, marks, unlisted, warnings)


def converted(file: Cells, name: str, column: Column) -> tuple[Values, list[str]]:
    """With warnings."""
    if column.kind != "category" and not column.recode:
        read = file.column(name, "numbers")
        is_written = column.kind == "date" and not _counts_days(read, column, file.date_format)
        numbers = read_days(read, file.date_format) if is_written else read.numbers()
        return numbers * column.multiply + column.add, read.warnings
    read = file.column(name, "categories", is_settled=True)
    levels, spelled = read.categories(limited=False), tidy if read.as_written else cell_column.level
    recode = {spelled(old): new and spelled(new) for old, new in column.recode.items()}
    for old in recode.keys() - set(levels.categories):
        if ":" in old and recode[old] is None:  # as YAML reads {1:0}
            raise InputError(f"columns.{name}.recode has {old}. Put a space after the colon.")
    names = [recode.get(old, old) for old in levels.categories]
    if column.kind == "category":
        return pd.Categorical(np.array([*names, None], object)[levels.codes]), read.warnings
    if words := [each for each in names if each is not None and to_number(each) is None]:
        raise InputError(
            f"Column {name} is to be published as numbers, but has {listed(words)}. Give each a "
            f"number, or null, in columns.{name}.recode."
        )
    numbers = np.array([*(each and to_number(each) for each in names), None], float)
    return numbers[levels.codes] * column.multiply + column.add, read.warnings


def _counts_days(read: cell_column.Column, column: Column, date_format: str | None) -> bool:
    """Whether its dates are plain numbers. Only the operator knows the day that they count from."""
    if read.words or read.is_missing.all() or has_dates(read, None):
        return False
    if column.add:
        return True
    if date_format is None:
        raise InputError(
            f"Column {read.name} is to be published as dates, but has numbers. If they count days, "
            f"give columns.{read.name} `add: -25569` for a spreadsheet's, or `add: -3653` for "
            "those of SAS or Stata. Otherwise give their form in data.date_format."
        )
    return False


def person_hashes(file: Cells, name: str) -> np.ndarray:
    read = file.column(name, "as_written")
    if read.is_missing.any():
        raise read.error(read.is_missing, "the person is missing. Fill it in, or remove the row.")
    return hashes(read.categories(limited=False))


def hashes(values: Values) -> np.ndarray:
    """They are stored, so they don't depend on a library's version."""
    if not isinstance(values, pd.Categorical):
        return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
    texts = [*values.categories, ""]
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8")[values.codes]


def _listed(values: Values, column: Column) -> Values:
    if column.levels is None:
        return values
    if not isinstance(values, pd.Categorical):
        is_listed = np.isin(values.round(9), np.array([*map(to_number, column.levels)]))
        return np.where(is_listed, values.round(9), np.nan)
    present = set(values.categories)
    levels = [
        tidy(each) if tidy(each) in present else cell_column.level(each) for each in column.levels
    ]
    return values.set_categories(list(dict.fromkeys(levels)))


def _misspelt_levels(name: str, read: Values, kept: Values, column: Column) -> list[str]:
    """A warning, if the levels miss all the file's values, or miss one only by its spelling."""
    lost = list(map(spell, pd.unique(read[pd.isna(kept) & ~pd.isna(read)])))
    near = {loose_key(level) for level in column.levels or ()}
    if not pd.isna(kept).all():
        lost = [value for value in lost if loose_key(value) in near]
    fix = f"Spell columns.{name}.levels as the file does, or use `recode`."
    return [f"{name} has {listed(lost)}, which its levels lack. {fix}"] if lost else []


def _codes(values: Values, column: Column, least: int) -> np.ndarray:
    """A quantity has two levels if it is mostly one value, and any far outliers have their own."""
    if column.levels is not None:
        return pd.factorize(values)[0].astype(np.int32)
    known, codes = np.flatnonzero(~np.isnan(values)), np.where(np.isnan(values), -1, 0)
    if len(known):
        away = np.abs(values[known] - np.median(values[known]))
        if 2 * np.count_nonzero(away) < len(known):
            codes[known] = away > 0
        codes[list(_outliers(values, known[np.argsort(away)], least))] = 2
    return codes.astype(np.int32)


def _outliers(values: Values, rows: np.ndarray, least: int) -> Iterator[int]:
    """Of `rows`, which have the farthest last."""
    for count in range(min(least - 1, len(rows))):
        if not cells.is_concentrated(values[rows[: len(rows) - count]], least):
            return
        yield rows[-1 - count]


def shown(site: Site, published: Published) -> pd.DataFrame:
    """For the operator: a line for each column."""
    lines = []
    for (name, column), (_, values) in zip(
        site.columns.items(), published.table(None).items(), strict=True
    ):
        if column.levels is None:
            holds = f"cuts: {column.spelled_cuts}"
        else:
            counts = values.value_counts(sort=False).sort_index()
            holds = listed([f"{spell(level)} ({n:,})" for level, n in counts.items() if n], 12)
        title = f"{column.rename} (from {name})" if column.rename else name
        lines.append([title, column.kind, values.count(), published.blanked[values.name], holds])
    return pd.DataFrame(lines, columns=["column", "kind", "cells", "blanked", "levels"])
