"""Kaplan–Meier curves for each group of a formula, with their medians and the log-rank test.

A simulation uses every time. Sites send only counts over the intervals that the run names.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.formula.design import cell_names
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats import curves
from fedsim.stats.catalogue import check_events
from fedsim.stats.curves import Times
from fedsim.stats.fit import TABLES, chi_square_tests, printed
from fedsim.stats.likelihood import Sample

from .gathering import every_row, survival_rows
from .weights import Weighing

MOST_GROUPS = 50
OVERALL = "(overall)"
WITHIN = "log-rank within clients"
ON_A_GRID = (
    "These curves are on a grid: a life table, in which whoever is censored within an interval "
    "counts as at risk for half of it. The medians are interpolated"
)
MOVED = (
    "So that no count rests on a few people, a site has counted some in a neighbouring interval. "
    "That can shift a curve a little; wider intervals in strategy.times avoid it."
)
Tables = dict[str, pd.DataFrame]  # by group


@dataclass(kw_only=True)
class KaplanMeier(Strategy):
    times: Times | None = None

    default_rounds = 1
    needs_every_client = True
    declaration = Declaration(formula_parts=("Surv", "entry", "strata", "weights"), predicts=False)

    def request(self, state: Arrays) -> Request:
        return Request("train")

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        return state | {name: reply[name] for name in ("observed", "expected", "variance")}

    def finished(self, state: Arrays) -> bool:
        return "observed" in state

    def report(self, state: Arrays) -> Report:
        report, is_grid = Report(), self.federation.deployed
        sums, events = {WITHIN: state}, state["observed"]
        if is_grid:
            drawn, sizes = self._life_tables(report)
            shown = drawn
        else:
            values = every_row(self.federation)
            drawn, shown = self._exact(values)
            sizes = np.bincount(values[:, -1].astype(np.int64), minlength=len(self._groups))
            sums = self._test_sums(values, state)
            if self._weighing.weights == "frequency":  # the rows count as repeated
                sizes = np.bincount(values[:, -1].astype(np.int64), values[:, -3], len(sizes))
                events = sums[WITHIN]["observed"]
        medians = pd.DataFrame({"group": self._groups, "rows": sizes.astype(np.int64)})
        medians["events"] = np.rint(events).astype(np.int64)
        medians = medians[medians["rows"] > 0]
        for name, column in {"median": "survival", "low": "low", "high": "high"}.items():
            medians[name] = [curves.median(each, column, is_grid) for each in drawn.values()]
        report.files = {"survival.csv": _stacked(shown), "medians.csv": medians}
        if shown is not drawn:
            report.files["curves.csv"] = _stacked(drawn)

        schema = self.federation.schema
        event = f"{schema.target} is {(schema.classes or [])[-1]}"
        weighed = f", by {self._weighing.weights} weights" if self._weighing.weights else ""
        report.shown[f"Median time until {event}{weighed}, with its 95% interval"] = medians
        if self.times:
            title = ON_A_GRID if is_grid else "The share without the event, with its 95% interval"
            report.shown[title] = report.files["survival.csv"].drop(columns="std_error")
        report.result = {
            "events": int(medians["events"].sum()),
            "on_a_grid": is_grid,
            "rows_used": self.federation.rows,
            "note": f"{ON_A_GRID}." if is_grid else None,
        }
        if weighed:
            report.result |= self._weighing.statistics
            report.result["note"] = (
                f"The curves and tests are{weighed[1:]}, whose sums are the numbers at risk."
            )
        if (balance := self._weighing.balance) is not None:
            report.files["balance.csv"] = report.shown[TABLES["balance.csv"]] = balance
            report.warnings += self._weighing.imbalance()
        if len(medians) > 1:
            tests = {name: (*curves.log_rank(each), np.inf) for name, each in sums.items()}
            report.files["tests.csv"] = table = chi_square_tests(tests)
            report.shown["Whether the groups differ"] = printed(table)
        return report

    def _life_tables(self, report: Report) -> tuple[Tables, np.ndarray]:
        reply, times = self.federation.ask(Request("counts")), np.array(self.times)
        if reply["moved"]:
            report.warnings.append(MOVED)
        counts = zip(self._groups, reply["exits"], reply["entries"], strict=True)
        tables = {name: curves.life_table(times, *both) for name, *both in counts if both[0].any()}
        return tables, reply["exits"].sum(axis=(1, 2))

    def _exact(self, values: np.ndarray) -> tuple[Tables, Tables]:
        """The whole curves, and those at any stated times."""
        groups = {
            name: self._sample(values[chosen])
            for number, name in enumerate(self._groups)
            if (chosen := values[:, -1] == number).any()
        }
        is_robust = self._weighing.errors == "robust"
        whole = {name: curves.kaplan_meier(rows, is_robust) for name, rows in groups.items()}
        if not self.times:
            return whole, whole
        times = np.array(self.times)
        return whole, {name: curves.at_times(whole[name], groups[name], times) for name in whole}

    def _test_sums(self, values: np.ndarray, unweighted: Arrays) -> dict[str, Arrays]:
        """Both tests are within any strata. The clients have summed the `unweighted` second."""
        federation, strata = self.federation, values[:, -2]
        is_robust = self._weighing.errors == "robust"

        def within(sets: np.ndarray) -> Arrays:
            rows = values[np.argsort(sets, kind="stable")]
            members = rows[:, -1:] == np.arange(len(self._groups))
            sizes = np.unique(sets, return_counts=True)[1]
            sample = replace(self._sample(rows), x=members * 1.0, sizes=sizes)
            return (curves.robust_log_rank_sums if is_robust else curves.log_rank_sums)(sample)

        sums = {"log-rank": within(strata), WITHIN: unweighted}
        if self._weighing.weights:
            owners = np.repeat(np.arange(len(federation.names)), federation.sizes["train"])
            sums[WITHIN] = within(owners * (strata.max() + 1) + strata)
        return sums

    def _sample(self, values: np.ndarray) -> Sample:
        """`values` end in the weight, the stratum and the group."""
        rows = survival_rows(values, self.federation.schema)
        return replace(rows, weights=values[:, -3]) if self._weighing.weights else rows

    @cached_property
    def _weighing(self) -> Weighing:
        return Weighing.of(self.federation, "auto")

    @property
    def _groups(self) -> list[str]:
        return [name or OVERALL for name in cell_names(self.federation.schema.factors)]

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        check_events(schema, "km")
        federation.require_everyone()
        federation.require_linear("km")
        if numbers := [name for name, levels in schema.factors.items() if levels is None]:
            raise InputError(
                f"strategy=km draws a curve for each group, but these are numbers: "
                f"{listed(numbers)}. Divide them, as in cut(age, c(0,65,Inf)), or use strategy=cox."
            )
        if (count := prod(map(len, schema.factors.values()))) > MOST_GROUPS:
            raise InputError(
                f"strategy=km draws up to {MOST_GROUPS} curves, and the formula makes {count:,} "
                "groups. Divide a number, as in cut(age, c(0,65,Inf)), or use fewer terms."
            )
        if federation.sizes["test"].any() or federation.sizes["validation"].any():
            raise InputError("strategy=km scores nothing, so it takes all rows. Hold none out.")
        if federation.deployed and schema.carried:
            raise InputError(
                "Sites send only counts, so strategy=km can't fit data.weights there. Leave that "
                "out, or use strategy=cox."
            )
        if federation.deployed and not self.times:
            raise InputError(
                "Sites send no one's time, so strategy=km needs the times at which to count. Add "
                "them, as in strategy.times=[180,365,730]."
            )


def _stacked(tables: Tables) -> pd.DataFrame:
    return pd.concat(tables, names=["group"]).reset_index("group").reset_index(drop=True)
