"""Survival curves, their medians, and the log-rank test.

With d events among n at risk at each time, or in each interval of a life table:

    S = Π (1 − d/n)        Var log S = Σ d / (n (n − d))        (Greenwood)
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pandas as pd
import scipy  # it loads `special` on first use
from pydantic import AfterValidator, BeforeValidator, Field

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive
from fedsim.stats.cox import RiskSets, Timeline
from fedsim.stats.fit import UPPER
from fedsim.stats.likelihood import Sample

Times = Annotated[
    list[Positive],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1, max_length=200),
    AfterValidator(lambda times: sorted(set(times))),
]
HALF = 0.5 + 1e-8  # what is half but for rounding is half


def kaplan_meier(rows: Sample, is_robust: bool = False) -> pd.DataFrame:
    """Of one group, at each time when a row leaves. Its counts are sums of any weights."""
    line = Timeline(rows)
    weights = _weights(rows)[line.row]
    events, exits = line.by_moment(line.event * weights), line.by_moment((line.sign > 0) * weights)
    left = line.at_risk(np.ones((len(weights), 1)))[:, 0] - line.by_moment(line.event * 1)
    counts = {
        "time": np.minimum.reduceat(line.time, line.firsts),
        # Rounding mustn't leave anyone where all have the event.
        "at_risk": np.where(left > 0, line.at_risk(weights[:, None])[:, 0], events),
        "events": events,
        "censored": exits - events,
    }
    table = pd.DataFrame(counts)[exits > 0][::-1].reset_index(drop=True)
    table = _with_survival(table, table["at_risk"].to_numpy())
    if not is_robust:
        return table
    error = _jackknife(line, weights, counts["at_risk"], events)[exits > 0][::-1]
    with np.errstate(divide="ignore"):
        return table.assign(**estimates(-np.log(table["survival"].to_numpy()), error))


def _weights(rows: Sample) -> np.ndarray:
    return rows.weights if np.ndim(rows.weights) else np.ones(len(rows.y), np.int64)


def _jackknife(line: Timeline, weights: np.ndarray, n: np.ndarray, d: np.ndarray) -> np.ndarray:
    """The robust error of log S at each moment, as in R's survfit.

    With G as Greenwood's sum, a row's influence is its weight times G's rise since its entry, less
    1/(n − d) once it has had the event.
    """

    def until(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[::-1])[::-1]

    with np.errstate(divide="ignore", invalid="ignore"):
        jump = np.where(d > 0, 1 / (n - d), 0)
        g = until(np.where(d > 0, jump * d / n, 0))
        entered = np.zeros(line.row.max() + 1)
        entered[line.row[line.sign < 0]] = g[line.moment[line.sign < 0]]
        start, squares = entered[line.row], weights**2.0
        final = g[line.moment] - start - np.where(line.event, jump[line.moment], 0)
        gone = until(line.by_moment((line.sign > 0) * squares * final**2))
        terms = squares[:, None] * start[:, None] ** np.arange(3)
        terms[~np.isfinite(start)] = 0  # they entered once the curve was at 0
        staying = line.at_risk(terms) - line.by_moment(terms * (line.sign > 0)[:, None])
        return np.sqrt(gone + staying[:, 0] * g**2 - 2 * staying[:, 1] * g + staying[:, 2])


def at_times(curve: pd.DataFrame, rows: Sample, times: np.ndarray) -> pd.DataFrame:
    """With the counts since the time before. Past the last row's time, a curve is unknown."""
    passed = np.searchsorted(curve["time"], times, "right")
    entry = -np.inf if rows.entry is None else rows.entry
    at_risk = [_weights(rows) @ ((entry < t) & (t <= rows.time)) for t in times]
    table = {"time": times, "at_risk": at_risk}
    for name in ("events", "censored"):
        table[name] = np.diff(np.r_[0, curve[name].cumsum()][passed], prepend=0)
    is_known = (times <= rows.time.max()) | (curve["survival"].iloc[-1] == 0)
    for name, first in {"survival": 1, "std_error": 0, "low": 1, "high": 1}.items():
        table[name] = np.where(is_known, np.r_[first, curve[name]][passed], np.nan)
    return pd.DataFrame(table)


def intervals(times: Sequence[float], time: np.ndarray, entry: np.ndarray | None) -> Arrays:
    """Each row's places among the exits and the entries of `life_table`."""
    entry = np.zeros(len(time)) if entry is None else entry
    return {"exit": np.searchsorted(times, time), "entry": np.searchsorted([0, *times], entry)}


def life_table(times: np.ndarray, exits: np.ndarray, entries: np.ndarray) -> pd.DataFrame:
    """Whoever enters or is censored within an interval counts as at risk for half of it.

    Args:
        times: The ends of the intervals, which belong to them.
        exits: The censored and the events, in each interval and then after the last.
        entries: Those there from the start, and then likewise.
    """
    (censored, events), late = exits[:-1].T, entries[1:-1]
    left = entries[0] + np.cumsum(late - censored - events)
    table = pd.DataFrame({"time": times, "at_risk": left, "events": events, "censored": censored})
    return _with_survival(table, np.maximum(left + events + (censored - late) / 2, events))


def _with_survival(table: pd.DataFrame, exposed: np.ndarray) -> pd.DataFrame:
    events = table["events"].to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - events / exposed)
        survival[np.cumsum(survival == 0) > 0] = 0
        error = np.sqrt(np.cumsum(events / (exposed * (exposed - events.astype(float)))))
        return table.assign(**estimates(-np.log(survival), error))


def estimates(hazard: np.ndarray, error: np.ndarray) -> Arrays:
    """From a cumulative hazard and its standard error. The interval is on the log-log scale."""
    with np.errstate(all="ignore"):
        spread = np.exp(scipy.special.ndtri(UPPER) * np.where(hazard == 0, 0, error / hazard))
        survival = np.exp(-hazard)
        ends = {"low": np.exp(-hazard * spread), "high": np.exp(-hazard / spread)}
        return {"survival": survival, "std_error": survival * error} | ends


def median(curve: pd.DataFrame, column: str, is_grid: bool) -> float:
    """When that column falls to a half. On a grid, it falls evenly within an interval."""
    time, level = np.r_[0, curve["time"]], np.r_[1, curve[column]]
    if not (level <= HALF).any():
        return np.nan
    first = int(np.argmax(level <= HALF))
    if is_grid:
        return float(np.interp(0.5, level[[first, first - 1]], time[[first, first - 1]]))
    below = np.flatnonzero(level < 1 - HALF)  # as in R, it is the middle of a stay at a half
    return float((time[first] + time[below[0] if len(below) else first]) / 2)


def log_rank_sums(rows: Sample) -> Arrays:
    """Within strata. `rows.x` has a column of 0 and 1 for each group."""
    line = Timeline(rows)
    members = (rows.x * _weights(rows)[:, None])[line.row]
    events = line.by_moment(line.event * members.sum(axis=1))
    at_risk, events = line.at_risk(members)[events > 0], events[events > 0]
    everyone = at_risk.sum(axis=1)
    shares = at_risk / everyone[:, None]
    spread = events * (everyone - events) / np.maximum(everyone - 1, 1)
    return {
        "observed": members[line.event].sum(axis=0),
        "expected": events @ shares,
        "variance": np.diag(spread @ shares) - shares.T @ (spread[:, None] * shares),
    }


def robust_log_rank_sums(rows: Sample) -> Arrays:
    """For weights that aren't counts: those of Cox's robust score test, by Breslow's rule."""
    scores = RiskSets(np.zeros(rows.x.shape[1]), rows, "breslow").scores() * rows.weights[:, None]
    return {"observed": scores.sum(axis=0), "expected": np.zeros(1), "variance": scores.T @ scores}


def log_rank(sums: Arrays) -> tuple[float, int]:
    """The χ² statistic, and its degrees of freedom."""
    values, vectors = np.linalg.eigh(sums["variance"])
    real = values > 1e-10 * max(values.max(), 1)
    along = ((sums["observed"] - sums["expected"]) @ vectors)[real]
    return float(along @ (along / values[real])) if real.any() else np.nan, int(real.sum())
