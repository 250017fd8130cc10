"""The gate: a site's memory of all the sums that it has given about its table, to any analyst.

A sum is over some rows, of some column. The gate keeps each as a vector with an entry for each row,
which is zero outside those rows. Whoever has several sums has all their linear combinations, so the
gate refuses a new one if some combination would then be zero for all but a few people.
"""

import json
import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, counted
from fedsim.data.formula.design import BALANCED, EXTRA, check_size
from fedsim.data.source import Source
from fedsim.data.tables.settings import NO_TARGET, TableSettings
from fedsim.method.declaration import Declaration
from fedsim.site.published import Published
from fedsim.site.table import cells
from fedsim.site.table.cells import RowsRefusal
from fedsim.site.table.columns import Vocabulary
from fedsim.stats.curves import intervals

FOLDER = "published"  # in a site's folder
MOST_NUMBERS = 2**28  # in its memory
RESTORE = "Restore it: without it, the site doesn't know what it has given."

Sums = dict[str, np.ndarray]  # by a name for refusals: a matrix, with a row for each row asked
Summed = Literal["rows", "target", "columns", "terms"]  # each takes in those before it


class Gate:
    def __init__(self, folder: Path, table: Published, least: int) -> None:
        """It writes nothing until it is told to remember."""
        self.least, self._folder, self.table = least, folder / FOLDER, table
        given = sorted(self._folder.glob("given_*.safetensors"))
        self._count = len(given)
        if given and given[-1] != self._path(len(given)):
            raise InputError(f"A file is missing from {self._folder}. {RESTORE}")
        self._numbers, self._persons = self._follow_rows(table) if given else self._first(table)
        self._is_pinned = False
        self._people = pd.factorize(self._persons)[0]
        self._basis = np.zeros((self._people.max() + 1, 0))  # orthonormal, over people
        for path in given:
            stored = files.read_arrays(path, RESTORE)[0]
            self._basis = self._with(self._by_person(stored["rows"], stored["values"]))[0]

    def check(self, rows: np.ndarray, sums: Sums) -> None:
        """`rows` are the file's, by number."""
        self._checked(rows, sums)

    def undescribable(self, asked: "Asked") -> list[str]:
        """The columns that a cohort's table must do without. Of two that clash, it is the later."""
        rows, sums = asked.sums("columns", np.unique(asked.owners), False)
        by, used = asked.declared.by, (name for term in asked.terms.values() for name in term)
        names = [name for name in dict.fromkeys(used) if name in asked.variables and name != by]
        unfit = [name for name in names if cells.singles_out(asked.variables[name], self.least)]

        def passes(without: list[str]) -> bool:
            gone = {*without, *(f"{name} by {by}" for name in without)}
            try:
                self.check(rows, {name: each for name, each in sums.items() if name not in gone})
            except RowsRefusal:
                return False
            return True

        for later, name in enumerate(() if passes(unfit) else names, 1):
            if name not in unfit and not passes(unfit + names[later:]):
                unfit.append(name)
        return unfit

    def admit(self, rows: np.ndarray, sums: Sums, analyst: str) -> None:
        """They are on disk when this returns."""
        basis, new = self._checked(rows, sums)
        if not len(new):
            return
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if not self._is_pinned:
            arrays = {"numbers": self._numbers, "persons": self._persons}
            arrays |= {str(n): marks for n, marks in enumerate(self.table.marks.values())}
            notes = {"columns": list(self.table.marks)}
            files.write_arrays(self._folder / "rows.safetensors", arrays, notes)
            self._is_pinned = True
        arrays = {"rows": self._numbers[rows], "values": np.column_stack([*sums.values()])[:, new]}
        files.write_arrays(self._path(self._count + 1), arrays, {"analyst": analyst})
        self._basis, self._count = basis, self._count + 1

    def _checked(self, rows: np.ndarray, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
        def extended(count: int) -> tuple[np.ndarray, np.ndarray]:
            values = np.column_stack(list(sums.values())[:count])
            return self._with(self._by_person(self._numbers[rows], values))

        basis, new = extended(len(sums))
        if basis.size > MOST_NUMBERS:
            raise InputError(
                f"It can remember {MOST_NUMBERS // len(basis):,} sums over a table of its size, "
                "and this run would take it past that. Use fewer terms, or terms of earlier runs."
            )
        if len(new) and cells.isolates(basis, self.least):
            firsts = enumerate(sums, 1)
            name = next(name for n, name in firsts if cells.isolates(extended(n)[0], self.least))
            raise self._refusal(name)
        return basis, new

    def _refusal(self, name: str) -> RowsRefusal:
        earlier = "and all that it has answered before, " if self._count else ""
        leave = "Fit the weights' model without it" if BALANCED in name else "Leave that out"
        return RowsRefusal(
            f"Together with the terms before it, {earlier}{name} would single out fewer than "
            f"{self.least} people, which min_cell in site.yaml forbids. {leave}, use a coarser "
            "term or a wider data.where, or use the same columns and rows as the run that first "
            "had it."
        )

    def _by_person(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(self._basis), values.shape[1]))
        np.add.at(totals, self._people[numbers], values)
        return totals

    def _with(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The basis, extended to span them, and which of them that took."""
        from scipy.linalg import qr

        rest = vectors / np.maximum(np.linalg.norm(vectors, axis=0), 1e-300)
        for _ in range(2):  # the second time takes out the rounding of the first
            rest -= self._basis @ (self._basis.T @ rest)
        q, r, order = qr(rest, mode="economic", pivoting=True)
        rank = np.count_nonzero(np.abs(r.diagonal()) > 1e-8)
        return np.column_stack([self._basis, q[:, :rank]]), np.sort(order[:rank])

    def _path(self, number: int) -> Path:
        return self._folder / f"given_{number:06}.safetensors"

    # Each row that was ever published has a number, which it keeps while the file changes.

    def _first(self, table: Published) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the file's rows, and the person of each number."""
        numbers = np.arange(len(table.blank))
        return numbers, numbers.astype(np.uint64) if table.persons is None else table.persons

    def _follow_rows(self, table: Published) -> tuple[np.ndarray, np.ndarray]:
        stored, notes = files.read_arrays(self._folder / "rows.safetensors", RESTORE)
        then = {name: stored[str(n)] for n, name in enumerate(notes["columns"])}
        shared = [name for name in then if name in table.marks]
        if not shared:
            raise InputError(
                "The table has none of the columns that the site has answered about, so it can't "
                f"tell who is new. Keep one as it was. For other people, remove {self._folder}."
            )
        places = _row_keys(then, shared).get_indexer(_row_keys(table.marks, shared))
        is_new, count = places < 0, len(stored["persons"])
        numbers = np.where(is_new, count + np.cumsum(is_new) - 1, stored["numbers"][places])
        persons = np.r_[stored["persons"], numbers[is_new].astype(np.uint64)]
        gone = np.setdiff1d(stored["numbers"], numbers)
        if table.persons is None:
            changed = max(len(gone), int(is_new.sum()))  # an edited row is one of each
        else:
            persons[numbers] = table.persons
            changed = len(np.unique(persons[np.r_[gone, numbers[is_new]]]))
        if 0 < changed < self.least:
            raise InputError(
                f"The file differs from the one that the site has answered about by "
                f"{counted(changed, 'row' if table.persons is None else 'person')}, which the same "
                f"run, made again, would show. Put the old file back until {self.least} people or "
                "more have been added, changed or removed."
            )
        return numbers, persons


def _row_keys(marks: dict[str, np.ndarray], columns: list[str]) -> pd.MultiIndex:
    """Rows that are alike are told apart by their order."""
    keys = pd.util.hash_pandas_object(pd.DataFrame({c: marks[c] for c in columns}), index=False)
    return pd.MultiIndex.from_arrays([keys, keys.groupby(keys).cumcount()])


# -- What a run's sums are made of.


CLIENT = "the client"
WEIGHTS = (EXTRA["weight"], EXTRA["trials"])
MOST_CELLS = 20_000  # of one cross table


@dataclass(frozen=True)
class Cell:
    """Of a cross table."""

    name: str
    variables: tuple[str, ...]
    people: int
    is_counted: bool  # by the run's sums


def small_cells(found: list[Cell], least: int, vouched: Container[str] = ()) -> list[Cell]:
    """Those whose few people the sums would count, unless other sites have enough there."""
    return [c for c in found if c.is_counted and 0 < c.people < least and c.name not in vouched]


@dataclass
class Asked:
    """Some rows of the published table, with a run's variables as it has computed them."""

    rows: np.ndarray  # their numbers in the file
    owners: np.ndarray  # their clients
    variables: dict[str, cells.Column]  # the target first
    coded: dict[str, str]  # those that are made of a column with published levels, and that column
    terms: dict[str, cells.Term]
    strata: list[str]
    declared: Declaration = field(default_factory=Declaration)
    intervals: Arrays = field(default_factory=dict)  # of a life table: each row's, as it is counted

    @classmethod
    def of(
        cls,
        source: Source,
        order: np.ndarray,
        offsets: np.ndarray,
        data: TableSettings,
        vocabulary: Vocabulary,
    ) -> "Asked":
        """`order` picks rows of the source, whose `origin` gives their numbers."""
        assert source.origin is not None and isinstance(source.x, pd.DataFrame)
        x, formula = source.x.take(order), data.parsed_formula
        variables = {data.target_name: source.y[order]} if data.target != NO_TARGET else {}
        variables |= {name: x[name].values for name in x if name != EXTRA["person"]}
        made_of = {name: [name] for name in variables}
        for each in [formula.response, *formula.variables, *formula.strata] if formula else ():
            # A stratum may be the clients' column, which is none of the variables.
            made_of |= {name: each.columns for name in each.names if name in variables}
        coded = {
            name: column
            for name, (column, *others) in made_of.items()
            if not others and column in vocabulary and vocabulary[column].levels is not None
        }
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        terms = dict(cells.terms_of(formula, variables))
        strata = [each.name for each in formula.strata if each.name in x] if formula else []
        return cls(source.origin[order], owners, variables, coded, terms, strata)

    def declare(self, declaration: Declaration) -> None:
        self.declared, given = declaration, self.variables
        if times := declaration.life_table:
            self.intervals = intervals(times, given[EXTRA["time"]], given.get(EXTRA["entry"]))

    def of_client(self, client: int) -> "Asked":
        own = self.owners == client
        terms = {
            name: {key: [column[own] for column in each] for key, each in term.items()}
            for name, term in self.terms.items()
        }
        variables = {name: values[own] for name, values in self.variables.items()}
        rows, owners = self.rows[own], self.owners[own]
        return replace(self, rows=rows, owners=owners, variables=variables, terms=terms)

    def sums(self, summed: Summed, clients: np.ndarray, by_client: bool) -> tuple[np.ndarray, Sums]:
        """Over those clients' rows, which it gives too."""
        chosen = np.isin(self.owners, clients)
        sums = {"this run's set of rows": np.ones((len(chosen), 1))}
        if by_client:
            check_size(len(clients), len(chosen))
            sums["a client"] = (self.owners[:, None] == clients).astype(float)
        count = {"rows": 0, "target": 1}.get(summed, len(self.variables))
        for name, values in list(self.variables.items())[:count]:
            sums[name] = _columns({name: [self._as_levels(name)]}, len(chosen))
            if name in self.coded or not isinstance(values, pd.Categorical):
                sums[name] = np.column_stack([sums[name], ~pd.isna(values)])
        for name, term in self.terms.items() if summed == "terms" else ():
            if len(term) > 1:
                sums[name] = _columns(term, len(chosen))
                sums |= self._slopes_cells(name, term)
        if summed in ("columns", "terms") and (by := self.declared.by) in self.variables:
            sums |= self._by_group(str(by))
        if summed == "terms":
            sums |= self._over_time()
            if weights := [self.variables[n] for n in WEIGHTS if n in self.variables]:
                weight = np.prod(weights, axis=0)[:, None]
                sums |= {f"{name} with the weights": weight * each for name, each in sums.items()}
        return self.rows[chosen], {name: values[chosen] for name, values in sums.items()}

    def _by_group(self, by: str) -> Sums:
        """Within each group: which cells are known, and each quantity's sum."""
        groups = _columns({by: [self._as_levels(by)]}, len(self.rows))
        factors, sums = self._factors(), {}
        for name, values in self.variables.items():
            own = [~pd.isna(values), *([] if name in factors else [np.nan_to_num(values)])]
            sums[f"{name} by {by}"] = np.column_stack([each[:, None] * groups for each in own])
        return sums

    def _over_time(self) -> Sums:
        parts = [{"when": [cells.as_categories(each)]} for each in self.intervals.values()]
        if times := self.declared.baselines:
            time, event = self.variables[EXTRA["time"]], next(iter(self._factors().values()))
            sets = {name: [self.variables[name]] for name in self.strata}
            sets[CLIENT] = [cells.as_categories(self.owners)]
            is_event = event.codes == len(event.categories) - 1
            failing = np.where(is_event & (time <= times[-1]), np.searchsorted(times, time), np.nan)
            # It also tells whether anyone is left at each time. Those who leave just then matter
            # to that only where they are the last, and otherwise count as in a life table.
            last = pd.Series(time).groupby([each[0] for each in sets.values()], observed=True).max()
            ends_then = last.isin(times).any()
            whens = failing, np.searchsorted(times, time, "right" if ends_then else "left")
            parts += [sets | {"when": [cells.as_categories(each)]} for each in whens]
        columns = [_columns(each, len(self.rows)) for each in parts]
        return {"an interval of strategy.times": np.column_stack(columns)} if columns else {}

    def _slopes_cells(self, name: str, term: cells.Term) -> Sums:
        """A slope by group, times another term's categories, sums a quantity in each cross cell."""
        factors = self._factors()
        own = term.keys() & factors
        if not own or own == term.keys():
            return {}
        crossed = {tuple(sorted(own | other)) for other in self._categories_of_terms(factors)}
        return {
            f"{name} with {' and '.join(n for n in names if n not in own)}": _columns(
                {each: [factors[each]] for each in names}, len(self.rows)
            )
            for names in sorted(crossed)
            if len(names) > len(own)
        }

    def cross_tables(self, by_client: bool, people: np.ndarray | None) -> list[Cell]:
        """A regression's sums give those of the categories of any two terms, or of the target."""
        factors, uses = self._factors(), Counter(self.coded.values())
        persons = None if people is None else pd.factorize(people[self.rows])[0]
        if (by := self.declared.by) in factors:
            pairs = ({str(by): factors[by], name: factors[name]} for name in factors if name != by)
            return [cell for pair in pairs for cell in _cells(pair, persons, is_counted=True)]
        # A product with a number of three values or more is no count, unless its square is there.
        numbers = {n for n in self.coded if not isinstance(self.variables[n], pd.Categorical)}
        uncounted = {
            name
            for name in numbers
            if len(factors[name].categories) > 2 and uses[self.coded[name]] == 1
        }
        sets = self._categories_of_terms(factors)
        if by_client:
            factors[CLIENT] = pd.Categorical(self.owners)
            sets.append({CLIENT})
        if self.intervals:  # a curve is for each cell of all the terms
            sets.append({name for term in self.terms.values() for name in term} & factors.keys())
        tables = {tuple(sorted(a | b)) for a, b in combinations(sets, 2) if len(a | b) > 1}
        found = [
            cell
            for names in sorted(tables)
            for cell in _cells({n: factors[n] for n in names}, persons, uncounted.isdisjoint(names))
        ]
        for kind, places in self.intervals.items():  # `join_intervals` sees to those that are small
            table = self._curves(kind) | {kind: cells.as_categories(places)}
            found += _cells(table, persons, is_counted=False)
        return found

    def join_intervals(self, vouched: set[str], least: int, people: np.ndarray | None) -> None:
        """A few people in a cell of the life table are counted in the nearest one that has any."""
        persons = self.rows if people is None else people[self.rows]
        for kind, places in self.intervals.items():
            curves = self._curves(kind)
            keys = pd.DataFrame(curves, range(len(places))).astype(str).assign(all="")
            for key, rows in keys.groupby(list(keys)).indices.items():
                levels = dict(zip(curves, np.atleast_1d(key), strict=False))
                every = range(len(self.declared.life_table) + 2)
                safe = [n for n in every if json.dumps(levels | {kind: str(n)}) in vouched]
                places[rows] = cells.joined(places[rows], persons[rows], safe, least)

    def _curves(self, kind: str) -> dict[str, pd.Categorical]:
        """What a life table's counts of that kind are divided by."""
        names = {name for term in self.terms.values() for name in term}
        names |= {next(iter(self.variables))} if kind == "exit" else set()
        return {name: factor for name, factor in self._factors().items() if name in names}

    def _factors(self) -> dict[str, pd.Categorical]:
        levels = {name: self._as_levels(name) for name in self.variables}
        return {name: v for name, v in levels.items() if isinstance(v, pd.Categorical)}

    def _categories_of_terms(self, factors: dict[str, pd.Categorical]) -> list[set[str]]:
        return [{name} for name in factors] + [t.keys() & factors for t in self.terms.values()]

    def _as_levels(self, name: str) -> cells.Column:
        values = self.variables[name]
        if name not in self.coded or isinstance(values, pd.Categorical):
            return values
        return cells.as_categories(values)


def _cells(
    factors: dict[str, pd.Categorical], persons: np.ndarray | None, is_counted: bool
) -> list[Cell]:
    """Every cell of the cross table, the empty ones too. A cell has the same name at all sites."""
    used = [factor.remove_unused_categories() for factor in factors.values()]
    shape, rows = [len(factor.categories) for factor in used], len(used[0])
    if math.prod(shape) > MOST_CELLS:
        raise InputError(
            f"The cross table of {' and '.join(factors)} has over {MOST_CELLS:,} cells. Use fewer "
            "interactions, or fewer levels."
        )
    if not all(shape):
        return []
    known = np.min([factor.codes for factor in used], axis=0) >= 0
    places = np.ravel_multi_index([factor.codes[known] for factor in used], shape)
    if persons is not None:
        places = np.unique(places * rows + persons[known]) // rows
    counts = np.bincount(places, minlength=math.prod(shape)).tolist()
    crossed = product(*(factor.categories.astype(str) for factor in used))
    return [
        Cell(json.dumps(dict(zip(factors, levels, strict=True))), tuple(factors), count, is_counted)
        for levels, count in zip(crossed, counts, strict=True)
    ]


def _columns(term: cells.Term, rows: int) -> np.ndarray:
    """Zero where a cell is missing. A lone quantity is centred, or its mean would hide the rest."""
    check_size(cells.width(term), rows)
    values = cells.encoded(term)
    if len(term) == 1 and not isinstance(next(iter(term.values()))[0], pd.Categorical):
        values = values - np.nan_to_num(pd.DataFrame(values).median().to_numpy())
    return np.nan_to_num(values)
