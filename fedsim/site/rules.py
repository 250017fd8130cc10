"""A site's rules: what `min_cell` asks of a run's rows, and the stage that every reply must pass.

A refusal reaches the server, so it names a column or a sum, but no value.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.aggregation.door import Stage, Step
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.data import public
from fedsim.data.formula.design import EXTRA, check_size, is_extra
from fedsim.data.rows import Rows, spans
from fedsim.data.source import NO_LABEL
from fedsim.method.client import Client
from fedsim.method.node_data import NodeData
from fedsim.metrics import scores
from fedsim.metrics.ranking import CALIBRATION_BINS
from fedsim.models.settings import LINEAR
from fedsim.participation import All
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import SCALES, SCORES, TRAIN, UPDATE
from fedsim.protocol.messages import ALL_COARSE, INFLUENCE, SCORE, Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.site.allowed import describes, may_weigh_rows
from fedsim.site.settings import Site
from fedsim.site.table import cells
from fedsim.training.settings import check_batch_size

ROWS_PER_COEFFICIENT = 3  # as in DataSHIELD
NEGLIGIBLE = 0.01  # of a run's δ
FEWEST_ROWS = 5  # in a bin of scores
BINS = 128
ROWS_REFUSED = (
    "This strategy needs embeddings or other results for each client, which can reveal rows. "
    "Its operator can allow that with `allow_rows: true` in site.yaml."
)


def sends_unallowed_rows(site: Site, client: Client) -> bool:
    declared = client.declaration
    is_gated = declared.fits_alone and site.publishes and site.min_cell
    return client.sends_rows and not (site.allow_rows or declared.rows_are_terms or is_gated)


def parts_read(request: Request, parts: Iterable[str]) -> set[str]:
    """Those whose rows a reply may rest on. A method may take no notice of which is named."""
    named = {request.options.get("part", "train")} & set(parts)
    return named if request.phase in (SCORE, SCORES) else named | {"train"}


class Rules(Stage):
    """`disclosure` is None where min_cell doesn't apply. `admit` asks the gate or the ledger."""

    step = Step.RULES

    def __init__(
        self,
        client: Client,
        allow_rows: bool,
        least_scored: int,
        disclosure: "Disclosure | None",
        admit: Callable[[Request, Reply, Cohort], None],
    ) -> None:
        self._allow_rows, self._least = allow_rows, least_scored
        self._client, self._disclosure, self._admit = client, disclosure, admit

    def check(self, request: Request, total: Reply, cohort: Cohort) -> None:
        # Without allow_rows, a site gives scores only where just their totals leave.
        if request.phase != SCORE and total.rows and not self._allow_rows:
            raise InputError(ROWS_REFUSED)
        if self._disclosure is not None:
            self._disclosure.check_reply(self._client, request, total, cohort)
        self._admit(request, total, cohort)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        if request.phase != SCORE or self._least == 1:
            return reply
        if INFLUENCE in request.arrays:  # its totals would tell each group's outcomes
            raise InputError("It sends only coarse scores, and no AUC by group.")
        sums = coarse_scores(reply.sums, self._least)
        if ALL_COARSE in request.options and "histograms" in sums:  # a 500th of the bytes
            fine_bins = sums["histograms"].shape[-1]
            starts = np.ceil(np.arange(BINS) * fine_bins / BINS).astype(np.int64)
            sums["histograms"] = np.add.reduceat(sums["histograms"], starts, axis=-1)
        return replace(reply, sums=sums)


@dataclass(frozen=True)
class Disclosure:
    least: int
    config: Config
    masked: bool  # whether its clients' scores leave only as their total
    rows_each: int = 1  # the most that one person has

    @property
    def least_batch(self) -> int:
        """Any so many rows are those of `least` people."""
        return (self.least - 1) * self.rows_each + 1

    def check_rows(self, parts: dict[str, Rows]) -> None:
        """Before anything about them leaves."""
        train, config = parts["train"], self.config
        check_batch_size(getattr(config.make_client(), "batch_size", None), self.least_batch)
        if config.data.test_client is not None:
            # Its sums are the difference between this run's and those of a run that it trains in.
            self._check_clients(parts["test"].sizes)
            if not len(train.y):  # then only scores and the classes' names leave
                return self._check_target(parts | {"train": parts["test"]})
            self._check_each_client(parts["test"], "a client left out by data.split")
        if len(train.y) < self.least:
            fix = "Hold out fewer rows, leave out columns with missing cells, or leave the site out"
            raise self._refusal("The split leaves it", fix, "training rows")
        sampled = not isinstance(config.participation, All) or config.participation.dropout
        is_apart = config.make_client().sends_rows or config.update_steps.sends_each
        if is_apart or (sampled and config.strategy.unit == "client"):
            self._check_clients(train.sizes)
        self._check_cells(parts)
        if config.make_client().declaration.sends_own_moments:
            self._check_each_client(train, "strategy.exchange=once")

    def _check_each_client(self, train: Rows, setting: str) -> None:
        """A client's own moments show as much of its rows as a site's sums do of the site's."""
        for client in np.flatnonzero(train.sizes).tolist():
            try:
                self.check_client(train, client)
            except InputError as error:
                raise type(error)(
                    f"With {setting}, min_cell holds for each client by itself, so "
                    f"leave that setting out, or mend this. {error}"
                ) from None

    def check_client(self, train: Rows, client: int) -> None:
        first, end = train.offsets[client : client + 2]
        own = Rows(train.x[first:end], train.y[first:end], np.array([0, end - first]))
        self._check_cells({"train": own})

    def _check_cells(self, parts: dict[str, Rows]) -> None:
        train, config = parts["train"], self.config
        self._check_target(parts)
        is_linear = config.model.target == LINEAR
        is_regression = is_linear and config.make_client().declaration.sends_moments
        if isinstance(train.x, pd.DataFrame):
            names = [name for name in train.x if name != EXTRA["person"]]
            columns = {name: self._as_encoded(name, train.x[name].values) for name in names}
        elif is_regression or (is_linear and train.x.ndim == 2):
            flat = train.x.reshape(len(train.y), -1)
            columns = {f"x{number + 1}": values for number, values in enumerate(flat.T)}
        else:
            return
        for name, values in columns.items():
            self._check_column(name, values)
        terms = dict(cells.terms_of(config.data.parsed_formula, columns))
        for name, term in terms.items():
            if len(term) > 1:
                check_size(cells.width(term), len(train.y))
                if cells.interaction_singles_out(term, self.least):
                    raise self._refusal(f"The interaction {name} singles out", "Leave it out")
        # A linear model only subtracts its offset.
        is_weighted = isinstance(train.y, pd.Categorical) or may_weigh_rows(config.tree)
        is_weighted |= EXTRA["trials"] in columns
        if EXTRA["offset"] in columns and is_weighted:
            offset = columns[EXTRA["offset"]]
            weights = np.exp(offset / 2 - offset.max() / 2)
            if cells.is_concentrated(weights, self.least):
                raise self._refusal("The offset puts nearly all the weight on", "Give its log()")
        if is_regression or (is_linear and isinstance(train.x, pd.DataFrame)):
            self._check_design(terms, columns, train)

    def check_batches(self, rows: int, total_rows: int) -> None:
        by_row = self.config.strategy.unit == "example"
        if by_row and rows and self._mean_batch(rows, total_rows) < self.least_batch:
            raise self._short_batch()

    def check_schedule(self, site: NodeData, plan: Plan | None, total_rows: int) -> None:
        """Once it is known how the batches are drawn."""
        if site.batches is None or not (rows := len(site.train.y)):
            return
        if plan is not None and plan.secret_cohorts:
            from scipy.stats import poisson

            # A refusal that looked at secret batches would tell of them, so this goes by chances.
            # Below its mean, a sum of independent coins has a lighter tail than Poisson's.
            chance = poisson.cdf(self.least_batch - 1, self._mean_batch(rows, total_rows))
            short = plan.schedule.rounds * chance > NEGLIGIBLE * plan.guarantee.delta
        else:
            sizes = [len(site.batches.scheduled(round_)) for round_ in range(1, site.rounds + 1)]
            short = cells.are_few(sizes, self.least_batch)
        if short:
            raise self._short_batch()

    def _mean_batch(self, rows: int, total_rows: int) -> float:
        return self.config.participation.mean_size(total_rows) * rows / total_rows

    def check_reply(self, client: Client, request: Request, reply: Reply, cohort: Cohort) -> None:
        """The server chooses whom it asks, for which part of the rows, and for which levels."""
        site, phase = client.site, request.phase
        for part in parts_read(request, site.parts):
            sizes = site.parts[part].sizes[cohort.index]
            if reply.rows and not (phase == SCORE and self.masked):
                self._check_clients(sizes)
            if cells.are_few(sizes.sum(), self.least):
                raise self._refusal("The clients that are asked have", "Use participation=all")
        if phase == "not_counts" and cells.are_few(reply.sums["rows"], self.least):
            raise self._refusal("The target is negative or not whole in", "Use another family")
        batches = site.batches if phase == TRAIN else None
        if batches is not None and cells.are_few(len(batches.of(phase, cohort)), self.least_batch):
            raise self._short_batch()
        if (counts := client.declaration.counts) is not None:
            for name, column in counts(request).items():
                self._check_counts(site, column, reply, name, cohort)
        for name, values in _possible_counts(client, request, reply, cohort):
            if cells.are_few(values[values == np.rint(values)], self.least):
                raise self._refusal(
                    f"In the answer to '{phase}', '{name}' may be a count of",
                    "Count larger groups. If it counts no rows, give the client's class "
                    f"`declaration = Declaration(not_counts=('{name}',))`",
                )

    def _check_counts(
        self, site: NodeData, column: str, reply: Reply, name: str, cohort: Cohort
    ) -> None:
        """The column too, among the rows of each total, as its moments may go with the counts."""
        if site.cells is not None:
            values = site.cells.y if column == site.schema.target else site.cells.x[column].values
            rows = spans(cohort.starts, cohort.sizes)
            for group in np.split(rows, np.cumsum(cohort.sizes)[:-1]) if reply.rows else [rows]:
                self._check_column(column, values[group])
        if cells.are_few((reply.sums | reply.rows).get(name, 0), self.least):
            raise self._rare_level(column)

    def _check_clients(self, sizes: np.ndarray) -> None:
        if cells.are_few(sizes, self.least):
            raise self._refusal(
                "The run would show a client by itself, and some have",
                "Use a method that asks all clients for one sum",
            )

    def _check_target(self, parts: dict[str, Rows]) -> None:
        """Classes that only held-out rows have are named too, so all the rows count as well."""
        y, every = parts["train"].y, [rows.y for rows in parts.values()]
        if isinstance(y, pd.Categorical):
            codes = np.concatenate([each.codes for each in every])
            few = any(cells.are_few(np.bincount(each), self.least) for each in (y.codes, codes))
        elif y.dtype.kind == "f":
            few = any(cells.singles_out(each, self.least) for each in y.reshape(len(y), -1).T)
        else:
            few = any(self._has_rare_label(each) for each in (y, np.concatenate(every)))
        if few:
            formula = self.config.data.parsed_formula
            raise self._refusal(
                f"The target {formula.target if formula else self.config.data.target_name} "
                "singles out",
                "Have rare classes merged by data.positive in site.yaml, or hold out fewer rows",
            )

    def _has_rare_label(self, y: np.ndarray) -> bool:
        labels = y.reshape(len(y), -1).astype(np.int64)
        if labels.max() <= 1:  # each place is a class of its own
            return cells.are_few([(labels == each).sum(axis=0) for each in (0, 1)], self.least)
        pairs = (labels * len(y) + np.arange(len(y))[:, None])[labels != NO_LABEL]
        return cells.are_few(np.bincount(np.unique(pairs) // len(y)), self.least)

    def _check_column(self, name: str, values: cells.Column) -> None:
        if not cells.singles_out(values, self.least):
            return
        if isinstance(values, pd.Categorical):
            raise self._rare_level(name)
        raise self._refusal(f"Column {name} singles out", "Leave it out")

    def _rare_level(self, name: str) -> InputError:
        return self._refusal(
            f"A level of {name}, or its missing cells, would single out",
            "Leave the column out, merge its rare levels, or use data.missing=drop",
        )

    def _check_design(
        self, terms: dict[str, cells.Term], columns: dict[str, Any], train: Rows
    ) -> None:
        rows = len(train.y)
        check_size(sum(map(cells.width, terms.values())), rows)
        blocks = {name: cells.encoded(term) for name, term in terms.items()}
        if cells.basis(list(blocks.values()), rows).shape[1] * ROWS_PER_COEFFICIENT > rows:
            if describes(self.config.tree):
                raise InputError(
                    "The table has too many columns for its rows: with min_cell in site.yaml, each "
                    f"needs {ROWS_PER_COEFFICIENT}. Choose fewer, with data.features or a formula."
                )
            raise InputError(
                "The model has too many coefficients for its rows: with min_cell in site.yaml, "
                f"each needs {ROWS_PER_COEFFICIENT} training rows. Use fewer terms."
            )
        # The sums hold these two beside the terms, so they too can be combined with them.
        if EXTRA["offset"] in columns:
            blocks["the offset"] = columns[EXTRA["offset"]]
        if isinstance(train.y, np.ndarray) and train.y.ndim == 1:
            blocks["the target"] = train.y

        def isolate(count: int) -> bool:
            return cells.isolates(cells.basis(list(blocks.values())[:count], rows), self.least)

        if isolate(len(blocks)):
            name = next(name for count, name in enumerate(blocks, 1) if isolate(count))
            raise self._refusal(
                f"Together with the terms before it, {name} singles out",
                "Use fewer terms, or for a spline fewer knots",
            )

    def _as_encoded(self, name: str, values: Any) -> cells.Column:
        """Levels that data.public doesn't list count as missing."""
        if self.config.data.public and isinstance(values, pd.Categorical) and not is_extra(name):
            return values.set_categories(public.levels(self.config.data, name))
        return values

    def _short_batch(self) -> InputError:
        return self._refusal(
            "Its share of a batch can be",
            "Raise participation.per_round, or use participation=cyclic, whose batches are even. "
            "Its own noise lifts this rule only within a budget that its operator sets",
        )

    def _refusal(self, what: str, fix: str, rows: str = "rows") -> InputError:
        return cells.RowsRefusal(
            f"{what} fewer than {self.least} {rows}, which min_cell in site.yaml forbids. {fix}."
        )


def _possible_counts(
    client: Client, request: Request, reply: Reply, cohort: Cohort
) -> Iterator[tuple[str, np.ndarray]]:
    """All that a user's own code gives, but for what is known to count no rows.

    What fedsim's own phases give is covered by the rules on the rows, and by their declared counts.
    """
    phase, model, named = request.phase, client.site.model, reply.sums | reply.rows
    code = (client.answer, getattr(client, phase, client.answer))
    if phase in (SCALES, SCORES) or all(f.__module__.startswith("fedsim.") for f in code):
        return
    known = set(client.declaration.not_counts)
    if phase == SCORE:  # totals over enough rows, and bins that are about to be merged
        known |= {*reply.rows, "histograms", "calibration", "coarse"}
        known |= {name for name in named if name.startswith(scores.GROUP_PREFIX)}
    # These count clients, if their values fit that.
    asked, weight = len(cohort), named.get("weight", 0)
    known |= {n for n in ("non_finite", "clipped") if np.all(named.get(n, 0) <= asked)}
    if np.all(weight == asked) or np.all(weight + named.get("non_finite", 0) == asked):
        known.add("weight")
        if np.all(named.get("shortened") == weight):  # as it is when no update is clipped
            known.add("shortened")
    for name in sorted(named.keys() - known):
        values = np.atleast_1d(named[name])
        # Among a model's many numbers, some are whole by chance or by rounding.
        like_model = values.shape[-1] in (model.size, model.trainable)
        if like_model and (name == UPDATE or (values.dtype == np.float32 and (values % 1).any())):
            continue
        yield name, values


# -- The sums of scores that have many parts, made too coarse to show any one row.


def least_scored(site: Site, rows_each: int) -> int:
    """The fewest rows behind any part of a score that the site sends."""
    return (max(site.min_cell or 1, 1 if site.allow_rows else FEWEST_ROWS) - 1) * rows_each + 1


def coarse_scores(sums: dict[str, Any], least: int) -> dict[str, Any]:
    sums = dict(sums)
    if groups := scores.groups_of(sums):
        # Which are joined follows from their sizes alone, and so is the same for every method.
        starts = _starts(groups["rows"][None], least)
        for name, totals in groups.items():
            sums[scores.GROUP_PREFIX + name] = joined = np.zeros_like(totals)
            joined[starts] = np.add.reduceat(totals, starts)
    if "histograms" in sums:
        sums |= {"histograms": coarsened(sums["histograms"], least), "coarse": 1}
        sums["calibration"] = _coarse_calibration(sums["calibration"], least)
    return sums


def _coarse_calibration(bins: np.ndarray, least: int) -> np.ndarray:
    """Bins are joined until they have enough of both outcomes, and go where their mean lies."""
    cases, _, observed = bins
    joined = np.add.reduceat(bins, _starts(np.array([observed, cases - observed]), least), axis=1)
    places = np.nan_to_num(joined[1] / np.maximum(joined[0], 1)) * CALIBRATION_BINS
    places = places.clip(0, CALIBRATION_BINS - 1).astype(np.int64)
    return np.array([np.bincount(places, each, CALIBRATION_BINS) for each in joined])


def _starts(counts: np.ndarray, least: int) -> list[int]:
    """Of spans of neighbours that each have `least` in every row of `counts`, or else of one."""
    starts = [0]
    for cut in range(1, counts.shape[1]):
        sides = counts[:, starts[-1] : cut], counts[:, cut:]
        if all((side.sum(axis=1) >= least).all() for side in sides):
            starts.append(cut)
    return starts


def coarsened(histograms: np.ndarray, least: int = FEWEST_ROWS) -> np.ndarray:
    """Of the same shape, so that they still add up with other sites' fine ones."""
    return np.apply_along_axis(_coarsened, -1, histograms, least)


def _coarsened(counts: np.ndarray, least: int) -> np.ndarray:
    """Neighbouring rows go in groups, each counted in the middle of the wide bin of its mean."""
    places = np.repeat(np.arange(len(counts)), counts)
    if len(places) < least:
        return np.zeros_like(counts)
    groups = np.arange(len(places)) * (len(places) // least) // len(places)
    width = len(counts) / BINS
    means = np.bincount(groups, places) / np.bincount(groups)
    middles = ((means // width + 0.5) * width).astype(np.int64)
    return np.bincount(middles[groups], minlength=len(counts))
