"""Whether a site's column disagrees with the other sites'.

A site is judged by its own statistics and the pooled ones alone, so it can judge itself where the
server may not see them. Each function takes one entry a site, for one site or for a million.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from fedsim.base.errors import listed
from fedsim.data.statistics import Description

FEWEST_ROWS = 8  # at the site, and at the others
FEW_SITES = 12  # more than these may be people or countries, which differ widely by nature
MOST_LEVELS = 30  # a column with more holds names or codes, of which each site has its own


Moments = tuple[np.ndarray, np.ndarray]  # means and deviations


class Verdict(IntEnum):
    AGREES = 0
    LARGER_SCALE = 1
    SMALLER_SCALE = 2
    # These three are of a rest that is widely spread, as when it mixes two units itself.
    FAR_ABOVE = 3
    FAR_BELOW = 4
    BELOW = 5
    OTHER_CODES = 6
    OWN_LEVELS = 7
    FAR_CODE = 8


def of_numbers(
    count: np.ndarray, mean: np.ndarray, variance: np.ndarray, pooled: Description, sites: int
) -> np.ndarray:
    """The sites' verdicts, from their moments."""
    total, center, spread = pooled["count"], pooled["mean"][0], pooled["variance"][0]
    others = total - count
    with np.errstate(all="ignore"):
        rest_mean = center + (center - mean) * count / others
        between = count * total / others * np.square(mean - center)
        rest_variance = (total * spread - count * variance - between) / others
        own, rest = (mean, np.sqrt(variance)), (rest_mean, np.sqrt(rest_variance))
        rows = np.minimum(count, others)
        verdicts = _of_scales(own, rest, rows, sites)
        shift = np.abs(_lower_code(*own) - _lower_code(*rest))
    verdicts = np.where(np.isnan(shift), verdicts, (shift > 0) * Verdict.OTHER_CODES)
    # A column that is constant at a site may describe it.
    varies = (variance > 1e-14 * np.square(mean)) & (rest_variance > 1e-14 * spread)
    return verdicts * (varies & (rows >= FEWEST_ROWS))


def _of_scales(own: Moments, rest: Moments, rows: np.ndarray, sites: int) -> np.ndarray:
    """Whether the values hardly overlap, in a way that another unit would cause."""
    (mean, deviation), (rest_mean, rest_deviation) = own, rest
    # The more sites there are, the further the furthest lies by nature.
    far = 1.65 + 0.6 * np.log(max(1, sites / FEW_SITES))
    size, width = np.log(np.hypot(*own) / np.hypot(*rest)), np.log(deviation / rest_deviation)
    # A unit multiplies the mean and the deviation alike, so it shifts the logarithms.
    (place, spread), (rest_place, rest_spread) = _log_normal(*own), _log_normal(*rest)
    is_far = (np.abs(place - rest_place) > far * (spread + rest_spread)) & (mean * rest_mean > 0)
    is_far &= (np.abs(size) > np.log(1.8)) & (np.abs(rest_mean) > rest_deviation / 5)
    is_multiple = is_far & (np.abs(width - size) < np.log(2)) & (width / size > 0.4)
    # A unit with another zero moves the mean, as does standardising or a logarithm.
    distance = np.abs(mean - rest_mean) / (deviation + rest_deviation)
    is_moved = (distance > 1.8 * far) & (np.abs(size) > np.log(1.25))
    # Values on both sides of zero show their unit in their deviation alone.
    is_centred = (np.abs(mean) < deviation / 2) & (np.abs(rest_mean) < rest_deviation / 2)
    is_stretched = is_centred & (np.abs(width) > 1.1 * far + 8 / rows)
    is_low = (rest_mean > np.maximum(2 * mean, mean + 4 * deviation)) & (width < -np.log(5))
    is_clear = is_multiple | is_moved | is_stretched
    cases = {
        Verdict.LARGER_SCALE: is_clear & (size > 0),
        Verdict.SMALLER_SCALE: is_clear,
        Verdict.FAR_ABOVE: is_far & (size > 0) & (width > -np.log(2)),
        Verdict.FAR_BELOW: is_far & (size < 0) & (width < size + np.log(1.5)),
        Verdict.BELOW: is_low & (mean > 2 * deviation),
    }
    return np.select(list(cases.values()), list(cases))


def _log_normal(mean: np.ndarray, deviation: np.ndarray) -> Moments:
    variance = np.log1p(np.square(deviation / mean))
    return np.log(np.abs(mean)) - variance / 2, np.sqrt(variance)


def _lower_code(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Of values that are all k or k + 1, as only their moments can be, k. Otherwise NaN."""
    low = np.floor(mean)
    is_two = np.abs(np.square(deviation) - (mean - low) * (low + 1 - mean)) < 1e-9
    return np.where(is_two & (np.abs(low) < 10), low, np.nan)


def own_levels(counts: np.ndarray, pooled: np.ndarray, sites: int, least: int = 1) -> np.ndarray:
    """By site and level: those that only that site has, in more rows than chance would put there.

    A level with fewer than `least` rows plays no part.
    """
    rows, total = counts.sum(axis=1), pooled.sum()
    own = (counts == pooled) & (counts >= least)
    held = (counts * own).sum(axis=1)
    chance = (rows / max(total, 1)) ** held * sites * len(pooled)
    varies = np.count_nonzero(counts, axis=1) > 1  # or the column may describe the site
    judged = varies & (np.minimum(rows, total - rows) >= FEWEST_ROWS) & (len(pooled) <= MOST_LEVELS)
    return own & (judged & (held >= np.maximum(5, rows / 20)) & (chance < 0.01))[:, None]


def warnings(
    column: str, verdicts: np.ndarray, names: Sequence[str], detail: Callable[[int], str]
) -> list[str]:
    """From all the sites' verdicts. `detail` gives what may be told of one of the sites."""

    def having(*kinds: Verdict) -> np.ndarray:
        return np.flatnonzero(np.isin(verdicts, kinds))

    def named(sites: np.ndarray) -> str:
        shown = [f"{names[site]}{detail(site)}" for site in sites[:5]]
        return listed([*shown, *sites[5:]])

    if len(sites := having(Verdict.FAR_CODE)):  # which also explains any other verdict
        return [
            f"{column} has a value far from all its others at {named(sites)}. If that stands for "
            "a missing value, as 999 often does, declare it in data.na_values."
        ]
    # Where most sites have their own, the levels are parts of a site, such as its wards.
    if 0 < len(sites := having(Verdict.OWN_LEVELS)) <= max(3, len(names) / 2):
        return [
            f"{column} has levels at {named(sites)} that no other site has. If they mean the same "
            "as other sites' levels, spell them alike."
        ]
    if len(sites := having(Verdict.OTHER_CODES)):
        return [
            f"{column} has two codes at {named(sites)}, and another two at the other sites, as "
            "with 1 and 2 for 0 and 1. If they mean the same, code them alike."
        ]
    sites, fix = _on_another_scale(verdicts), "If the units differ, convert them to one."
    if not len(sites):
        return []
    if len(names) in (2, len(sites)):
        return [f"{column} has different scales at {named(np.arange(len(names)))}. {fix}"]
    rest = np.setdiff1d(np.arange(min(len(names), FEW_SITES)), sites)
    others = named(rest) if len(names) <= FEW_SITES else "the other sites"
    return [f"{column} is on another scale at {named(sites)} than at {others}. {fix}"]


def _on_another_scale(verdicts: np.ndarray) -> np.ndarray:
    """One odd site is in all the others' rest, so only the clearest verdicts count."""
    larger, smaller, above, far_below, below = (
        np.flatnonzero(verdicts == kind) for kind in list(Verdict)[1 : Verdict.BELOW + 1]
    )
    larger = larger if len(larger) or len(smaller) == 1 else above
    if len(larger) or len(smaller):  # of two sides, the one with fewer sites is the odd one
        return min(filter(len, (larger, smaller)), key=len)
    if len(verdicts) > FEW_SITES:  # some of many keep to a narrow part of the range
        return larger
    below = np.union1d(far_below, below)
    return below if len(far_below) or 2 <= len(below) <= len(verdicts) - 2 else larger
