"""A site's rows. What the readers say of them can quote a cell, so it stays in the site's log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.config import implied
from fedsim.config.config import Config
from fedsim.data import public
from fedsim.data.dataset import Dataset, NoRowsLeft, partition_and_split, site_stratifies
from fedsim.data.disagreement import client_warnings, copy_message, find_copies
from fedsim.data.rows import PARTS, Rows
from fedsim.data.source import DataSettings, Source
from fedsim.data.spelling import name_key, repeat_ids, to_number
from fedsim.data.tables import cohort
from fedsim.data.tables.reader import Csv, TableReader
from fedsim.data.tables.sheet import ROW_OF_FILE, MissingColumn
from fedsim.data.tables.target import FEW_VALUES
from fedsim.site.allowed import names_rare_value, refuse_filter
from fedsim.site.gate import Asked, Sums
from fedsim.site.published import Published
from fedsim.site.rules import Disclosure
from fedsim.site.settings import Site
from fedsim.site.table.cells import RowsRefusal, are_few, as_categories

# -- Whether a column holds numbers or categories, where one site's rows can't tell.
#
# A site with no case reads its target as a number, and one whose counts are all 0 or 1 as classes.
# The server settles each such column as a reader of all the rows would.

TARGET, COLUMN = "the target", "column "  # the parts of a site's layout
NUMBERS, CATEGORIES = "numbers", "categories"


def kind_of(values: np.ndarray | pd.Categorical) -> str:
    if values.ndim > 1:
        kind = NUMBERS if values.dtype.kind == "f" else "labels"
        return f"{kind} of shape {values.shape[1:]}"
    return CATEGORIES if isinstance(values, pd.Categorical) else NUMBERS


def open_target(source: Source, settings: DataSettings) -> pd.Categorical | None:
    """As classes, a target whose kind depends on the other sites: it has one number or two."""
    if not isinstance(settings, TableReader) or settings.task != "auto" or settings.positive:
        return None
    if name_key(settings.target) in map(name_key, [*settings.categorical, *settings.as_written]):
        return None
    if isinstance(y := source.y, pd.Categorical):
        are_numbers = all(to_number(level) is not None for level in y.categories)
        return y if are_numbers and len(y.categories) <= 2 else None
    return as_categories(y) if np.nanmin(y) == np.nanmax(y) else None


def settled_kinds(outlines: list[dict[str, Any]]) -> dict[str, str]:
    """The kind of each part that some site must read otherwise than it did."""
    layouts = [outline["layout"] for outline in outlines]
    kinds = {
        part: CATEGORIES
        for part in layouts[0]
        if part.startswith(COLUMN) and {each.get(part) for each in layouts} == {NUMBERS, CATEGORIES}
    }
    sure = {outline["layout"][TARGET] for outline in outlines if "values" not in outline}
    values = {value for outline in outlines for value in outline.get("values", ())}
    if sure <= {NUMBERS}:
        kind = CATEGORIES if len(values) == 2 and not sure else NUMBERS
        if any(each[TARGET] != kind for each in layouts):
            kinds[TARGET] = kind
    return kinds


def with_target(source: Source, classes: pd.Categorical, kind: str) -> Source:
    if kind == CATEGORIES:
        return replace(source, y=classes)
    numbers = np.array([*map(to_number, classes.categories), np.nan], float)
    return replace(source, y=numbers[classes.codes])


# -- Reading and splitting the rows.

FEW_ROWS = 5  # a level with fewer is rare
MOST_RARE = 5  # levels; a column with more looks as if it names rows


class NoRows(InputError):
    """In a run without noise, each of its rows lacks a cell that the run needs."""

    def __init__(self) -> None:
        super().__init__(
            "Each of its rows has a missing cell or fails data.where, so it takes no part."
        )


class SiteData:
    def __init__(
        self,
        site: Site,
        config: Config,
        published: Published | None,
        least_held_out: int | None = None,
    ) -> None:
        self._site, self._config, self._published = site, config, published
        self._is_private = config.privacy is not None
        self._least_held_out = least_held_out or site.least_rows
        self._missing = config.unlisted_levels
        # The clients' sizes have no noise, so a run could count the rows of any level for free.
        self._is_imputing = site.budget is not None and site.data.get("public") is None
        source = self._read()
        self._open_target = None if site.rehearsal else open_target(source, config.data)
        source = self._with_public_values(source)
        self._adopt(source)
        self._settings = _in_own_names(config.data, site.name, source)
        dataset = self._dataset(0)
        index, count = site.rehearsal or (0, 1)
        self._range = dataset.bounds(count)[index : index + 2].tolist()
        self.names = dataset.names[slice(*self._range)]
        self._trained = min(dataset.population, self._range[1]) - self._range[0]
        self._sizes = np.diff(dataset.rows["train"][1])[slice(*self._range)]

    def _read(self) -> Source:
        site, config = self._site, self._config
        if self._published is None:
            with _unquoted(self._is_private):
                source = config.load_rows()
        else:
            source = self._from_table(self._published)
        if site.least_rows > 1:
            self._refuse_chosen_rows(source)
        # A table's files would each be a client, and their names would leave the site.
        unnamed = getattr(config.data, "client", "") is None
        if site.rehearsal is None and (source.client is None or unnamed):
            return replace(source, client=repeat_ids([site.name], [len(source.y)]))
        return source

    def _with_public_values(self, source: Source) -> Source:
        data = self._config.data
        if (classes := self._open_target) is not None and data.public:
            self._open_target = None  # the public value says what it is
            if (entry := public.entry_for(data, data.target_name)) is not None:
                kind = CATEGORIES if isinstance(entry, list) else NUMBERS
                source = with_target(source, classes, kind)
        if self._site.budget is not None:
            source = public.with_listed_classes(source, data)
        return self._with_listed_levels(source) if data.public else source

    def _from_table(self, published: Published) -> Source:
        site, data = self._site, self._config.data
        assert isinstance(data, Csv)
        table = published.table(site.client_column, has_noise=site.budget is not None)
        origin = table.index.to_numpy()
        if data.person is not None:
            people = origin if published.persons is None else published.persons[origin]
            table = table.assign(**{data.person: pd.factorize(people)[0]})
        data.frame = table.set_axis(pd.Index(origin + 1, name=ROW_OF_FILE))
        data.in_days, self._everyone = site.vocabulary.dates, origin
        target = [name for name in table if name_key(name) == name_key(data.target)]
        if not self._is_private and target and table[target[0]].isna().all():
            raise NoRows
        with _unquoted(self._is_private):
            source = data.load()
        origin = origin if source.origin is None else origin[source.origin]
        folds = published.folds[origin] if site.least_rows > 1 else None
        return replace(source, origin=origin, folds=folds)

    def _refuse_chosen_rows(self, source: Source) -> None:
        """What the operator has set is the same in every run, and so can't tell two apart."""
        config, own, least = self._config, self._site.data, self._site.least_rows
        if config.data.public and config.unlisted_levels == "drop" and not own.get("public"):
            refuse_filter(source, config.data)
        with _unquoted():
            is_rare = own.get("positive") is None and names_rare_value(source, config.data, least)
        if is_rare:
            raise RowsRefusal(
                f"data.positive names a value of the target {config.data.target_name} that has "
                f"fewer than {least} rows, which min_cell in site.yaml forbids. Leave rare values "
                "out of it, or have its operator set data.positive in site.yaml."
            )
        # A regression can't do without complete rows.
        must_drop = config.data.parsed_formula or implied.needs_complete_rows(config.tree)
        is_dropping = getattr(config.data, "missing", None) == "drop" and not own.get("missing")
        if is_dropping and not must_drop and isinstance(source.x, pd.DataFrame):
            lost = source.x.isna().any(axis=1).to_numpy() & ~pd.isna(source.y)
            if are_few(lost.sum(), least):
                raise RowsRefusal(
                    f"data.missing=drop would single out fewer than {least} rows, which min_cell "
                    "in site.yaml forbids. Leave that out, or have its operator set it there."
                )

    def _with_listed_levels(self, source: Source) -> Source:
        data, missing = self._config.data, None if self._is_imputing else self._missing
        if missing != "error":
            return public.with_listed_levels(source, data, missing)
        public.with_listed_levels(source, data, None)  # these refusals quote no cell, and may leave
        with _unquoted():
            return public.with_listed_levels(source, data, missing)

    def _adopt(self, source: Source) -> None:
        if not (self._config.data.public or self._site.allow_rows or self._site.publishes):
            _refuse_naming_columns(source, is_table=isinstance(self._config.data, TableReader))
        self._source = source

    def settle(self, settled: dict[str, str]) -> None:
        """Read those parts of its layout as the kinds that the sites have in common."""
        source, x = self._source, self._source.x
        for part, kind in settled.items():
            name = part.removeprefix(COLUMN)
            if part == TARGET:
                if self._open_target is not None:
                    source = with_target(source, self._open_target, kind)
            elif isinstance(x, pd.DataFrame) and kind_of(x[name].values) == NUMBERS:
                x = x.assign(**{name: self._as_levels(name, x[name].to_numpy())})
        self._adopt(replace(source, x=x))

    def _as_levels(self, name: str, numbers: np.ndarray) -> pd.Categorical:
        data, levels = self._config.data, as_categories(numbers)
        if self._site.budget is not None:
            fits = False  # any other answer would depend on the rows
        elif self._site.data.get("categorical") is not None:  # its operator has the say
            fits = levels.categories.empty
        elif data.public:
            fits = set(levels.categories) <= set(public.levels(data, name))
        else:
            fits = len(levels.categories) <= FEW_VALUES
        if not fits:
            raise InputError(
                f"It differs: column {name} is numbers there, but categories at other sites. "
                "Code them alike, or name the column in data.categorical."
            )
        return levels

    def too_few_to_score(self, by_client: bool) -> bool:
        """Of the training rows, before the clients' numbers have settled the split."""
        data, sizes = self._config.data, self._sizes[self._sizes > 0]
        # Another number can cost a client one more row for each part that is drawn.
        drawn = (data.test_fraction > 0) + (data.validation_fraction > 0)
        fewest = np.maximum(sizes - (drawn if data.split == "rows" else 0), 1)
        return are_few(fewest if by_client else fewest.sum(), self._site.min_cell or 1)

    def outline(self) -> dict[str, Any]:
        """Its clients' names, and its columns' names and kinds."""
        x, y = self._source.x, self._source.y
        if isinstance(x, pd.DataFrame):
            columns = {COLUMN + name: kind_of(x[name].values) for name in x}
        else:
            encoder = Path(getattr(self._config.data, "encoder", "")).name
            origin = f" from {encoder}" if encoder else ""
            columns = {"a row": f"of shape {x.dtype if x.dtype.names else x.shape[1:]}{origin}"}
        outline = {
            "names": self.names.tolist(),
            "trained": self._trained,
            "target": self._source.target,
            "layout": columns | {TARGET: kind_of(y), "the outcome": name_key(self._source.target)},
        }
        if (classes := self._open_target) is not None:
            is_rare = are_few(classes.value_counts(), self._site.min_cell or 1)
            outline["values"] = [] if is_rare else classes.categories.tolist()
        if self._is_imputing and self._missing in ("drop", "error"):
            outline["imputes_unlisted"] = CATEGORIES in columns.values()
        if self._published is not None and self._site.budget is None:
            outline["blanked"] = math.ceil(100 * self._published.blanked_share)
        return outline

    def split(
        self, first: int, masked: bool = False
    ) -> tuple[dict[str, Rows], str, dict[str, Any]]:
        """Once its clients have their numbers: their rows, a fingerprint, and remarks on them."""
        dataset = self._dataset(first - self._range[0])
        self._split, self.source = dataset, dataset.source
        warnings = dataset.warnings + self._own_findings(dataset)
        for message in warnings:
            console.warn(message)
        missing = None if dataset.missing is None else dataset.missing.to_dict("index")
        if missing is not None and are_few(dataset.missing, self._site.min_cell or 1):
            missing = None
        remarks = {"warnings": len(warnings), "missing": missing, "imputed": bool(dataset.imputed)}
        if self._undrawn:
            remarks["withheld"] = self._undrawn
        lost = len(self._source.y) - len(dataset.source.y)
        if lost >= (1 if masked else self._site.min_cell or 1):
            remarks |= {"lost": lost, "warnings": len(warnings) - 1}  # the analyst is told so
        return next(dataset.by_node(self._range))[1], dataset.fingerprint(), remarks

    def without(self, columns: list[str]) -> dict[str, Rows]:
        """The rows that were split, with all the cells of those columns missing."""
        x = self.source.x
        assert isinstance(x, pd.DataFrame)
        blank = {name: x[name].mask(np.ones(len(x), bool)) for name in columns}
        self.source = replace(self.source, x=x.assign(**blank))
        self._split = replace(self._split, source=self.source)
        return next(self._split.by_node(self._range))[1]

    def asked(self) -> dict[str, Asked]:
        """For the gate, by part, once the rows are split."""
        data, known = self._config.data, self._site.vocabulary
        assert isinstance(data, Csv)
        parts = self._split.rows.items()
        return {part: Asked.of(self.source, *rows, data, known) for part, rows in parts}

    def flow(self) -> tuple[np.ndarray, Sums]:
        """For the gate: the rows that each step of data.where leaves."""
        steps = {
            f"data.where's {step}": left[:, None] * 1.0 for step, left in self._source.flow.items()
        }
        return self._everyone, steps

    def counted_flow(self, steps: list[str], is_gated: bool) -> dict[str, int]:
        """With min_cell and no gate, it answers as if its table had only the chosen rows."""
        counts = cohort.counted(self._source) if is_gated or not self._site.min_cell else {}
        return {step: counts.get(step, len(self._source.y)) for step in steps}

    def _own_findings(self, dataset: Dataset) -> list[str]:
        """Of its own clients. A refusal of a copy would tell of the rows, so it only warns."""
        source = dataset.source
        if self._site.rehearsal or source.client is None or not isinstance(source.x, pd.DataFrame):
            return []
        groups, warnings = find_copies(source, source.client)
        copied = [f"Clients {copy_message(names)} Remove the copy." for names in groups]
        return copied + warnings + client_warnings(dataset)

    def rehearsed_sizes(self, masked: bool, refusing: bool = True) -> np.ndarray:
        """Its clients' training rows, if `min_cell` lets the run pass. For its operator's eyes.

        The real split may differ by a row or two, as it follows the clients' numbers.
        """
        site, config, parts = self._site, self._config, self.split(0)[0]
        if site.min_cell and site.budget is None:
            try:
                Disclosure(site.min_cell, config, masked).check_rows(parts)
            except InputError as error:
                if refusing:
                    raise
                console.warn(f"A run on all the columns would be refused. {error}")
        return parts["train"].sizes

    def _dataset(self, first: int) -> Dataset:
        """Rows too few to hold out train, or they would be its difference from an unsplit run."""
        settings, self._undrawn = copy(self._settings), list[str]()
        dataset = self._split_by(settings, first)
        is_given = self._source.is_test is not None or settings.test_client is not None
        if self._source.folds is not None:
            self._undrawn = [
                part
                for part in (("validation",) if is_given else PARTS[1:])
                if getattr(settings, f"{part}_fraction") and not len(dataset.rows[part][0])
            ]
        for part in ("validation",) if is_given else ("test", "validation"):
            if are_few(len(dataset.rows[part][0]), self._least_held_out):
                setattr(settings, f"{part}_fraction", 0.0)
                self._undrawn.append(part)
                dataset = self._split_by(settings, first)
        return dataset

    def _split_by(self, settings: DataSettings, first: int) -> Dataset:
        config = self._config
        stratify = site_stratifies(config.strategy.unit if self._is_private else None)
        with _unquoted(self._is_private):
            return partition_and_split(
                self._source, settings, config.partition, config.seed, first, stratify
            )


def without_small_parts(
    parts: dict[str, Rows], least: int, by_client: bool
) -> tuple[dict[str, Rows], list[str]]:
    """Held-out rows too few to be scored are set aside. Also gives the parts that lost any."""
    parts, withheld = dict(parts), []
    for part in PARTS[1:]:
        rows = parts[part]
        enough = (
            rows.sizes >= least if by_client else np.full(len(rows.sizes), len(rows.y) >= least)
        )
        if not (kept := enough[rows.owners]).all():
            offsets = np.r_[0, np.cumsum(rows.sizes * enough)]
            parts[part] = replace(rows, x=rows.x[kept], y=rows.y[kept], offsets=offsets)
            withheld.append(part)
    return parts, withheld


def _in_own_names(settings: DataSettings, site: str, source: Source) -> DataSettings:
    """Where sites' clients share a name, the server calls them SITE/CLIENT."""
    name = settings.test_client
    if name is None or source.client is None or name in source.client.categories:
        return settings
    settings = copy(settings)
    settings.split = "client:" + name.removeprefix(f"{site}/")
    return settings


def _refuse_naming_columns(source: Source, is_table: bool) -> None:
    """Levels leave the site. All rows count, as the run chooses which of them train."""
    x = source.x
    columns = {name: x[name].values for name in x} if isinstance(x, pd.DataFrame) else {}
    # A table's target can be any of its columns. An array's labels are its classes.
    for name, values in (columns | ({source.target: source.y} if is_table else {})).items():
        if (
            isinstance(values, pd.Categorical)
            and (values.value_counts() < FEW_ROWS).sum() > MOST_RARE
        ):
            raise InputError(
                f"Column {name} looks as if it names rows: more than {MOST_RARE} of its values "
                f"have under {FEW_ROWS} rows each, and they would leave the site. Leave it out "
                "with data.exclude, or list its levels in data.public; or the operator can set "
                "`allow_rows: true` in site.yaml."
            )


@contextmanager
def _unquoted(is_private: bool = True) -> Iterator[None]:
    """A reader's error stays here. Only a run without noise is told that no row is left."""
    try:
        yield
    except InputError as error:
        console.warn(str(error))
        if isinstance(error, MissingColumn):
            raise InputError(f"Its data have no column {error.column}.") from None
        if isinstance(error, NoRowsLeft | cohort.NoCohort) and not is_private:
            raise NoRows from None
        raise RowsRefusal("It can't use its data. The reason is in its operator's log.") from None
