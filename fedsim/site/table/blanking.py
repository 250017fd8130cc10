"""Which cells a site blanks, and which rows it holds out, so that no fits differ by a few people.

A regression uses the rows that have all its columns. The rows of two fits therefore differ by whole
patterns, where a pattern is the rows that lack just the same cells. The difference of their sums is
a sum over those patterns, and over each level within them. So a pattern is safe if every level that
occurs in it has `least` people, and if it has that many more people than it has sums.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from fedsim.base import randomness
from fedsim.data.dataset import TEST, TRAIN, VALIDATION

LARGE = 100  # people; a pattern of the file that has so many is published as it is
MOST_TRIED, MOST_CHOSEN = 24, 8  # other patterns, of each kind of candidate and in all
DRAWS = 10  # of a pattern's held-out rows


@dataclass(frozen=True)
class Levels:
    codes: np.ndarray  # of each row and column: its level, or -1 if missing; 0 for any quantity
    people: np.ndarray | None  # whose each row is, by number; None if each is another's
    least: int

    def exposed(self, rows: np.ndarray, blank: np.ndarray) -> np.ndarray:
        """Of those rows' cells outside the `blank` columns: whether too few share their level."""
        places = self._places(rows, blank)
        return (self._counts(rows, places) < self.least)[places]

    def safe_part(self, rows: np.ndarray, blank: np.ndarray) -> np.ndarray:
        """What is left of a pattern once the exposed are taken out, again and again."""
        while len(rows) and (exposed := self.exposed(rows, blank).any(axis=1)).any():
            rows = rows[~exposed]
        if not len(rows) or blank.all():
            return rows[:0]
        # A pattern with most of the rows is no difference of two fits, but the whole of one.
        is_main = 2 * len(rows) > len(self.codes)
        people = len(rows) if self.people is None else len(np.unique(self.people[rows]))
        if is_main or people >= self.least + self._most_sums:
            return rows
        sums = sum(max(1, len(set(codes)) - 1) for codes in self.codes[rows].T[~blank].tolist())
        return rows if people >= self.least + sums else rows[:0]

    @cached_property
    def _most_sums(self) -> int:
        """Of a pattern, beside its number of rows."""
        return int(np.maximum(1, self.codes.max(axis=0)).sum())

    def _places(self, rows: np.ndarray, blank: np.ndarray) -> np.ndarray:
        """A number for each level of each column."""
        codes = self.codes[np.ix_(rows, ~blank)].astype(np.int64)
        widths = codes.max(axis=0, initial=0) + 1
        return codes + (np.cumsum(widths) - widths)

    def _counts(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        if self.people is None:
            return np.bincount(places.ravel())
        count = int(self.people.max()) + 1
        return np.bincount(np.unique(places * count + self.people[rows, None]) // count)


def blanked(levels: Levels) -> np.ndarray:
    """Whether each cell is missing in the published table. A row of such cells is left out."""
    blank = levels.codes < 0
    for column, others in enumerate(~np.eye(blank.shape[1], dtype=bool)):
        rows = np.flatnonzero(~blank[:, column])
        blank[rows, column] = levels.exposed(rows, blank=others)[:, 0]
    result, left = np.ones_like(blank), np.ones(len(blank), bool)
    for rows in _by_pattern(blank):
        if len(rows) >= LARGE and len(safe := levels.safe_part(rows, blank[rows[0]])) >= LARGE:
            result[safe], left[safe] = blank[safe], False
    pool = Pool(levels, blank, np.flatnonzero(left), (~result).sum(axis=0))
    for pattern, rows in pool.best():
        result[rows], left[rows] = pattern, False
    # Whoever is still left can join a pattern that already has all their levels.
    groups = [rows for rows in _by_pattern(result) if not left[rows[0]]]
    for rows in sorted(groups, key=lambda rows: result[rows[0]].sum()):
        pattern = result[rows[0]]
        fitting = np.flatnonzero(left & (blank <= pattern).all(axis=1))
        for codes in levels.codes.T[~pattern]:
            fitting = fitting[np.isin(codes[fitting], codes[rows])]
        result[fitting], left[fitting] = pattern, False
    return result


class Pool:
    """Rows whose own patterns are small. A few patterns are chosen, and each row is cut to one."""

    def __init__(
        self, levels: Levels, blank: np.ndarray, rows: np.ndarray, kept: np.ndarray
    ) -> None:
        """`kept` counts each column's cells that are published already."""
        self._levels, self._blank, self._rows, self._kept = levels, blank, rows, kept
        self._known = (~blank).sum(axis=0)

    def best(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """One pattern after another is added or exchanged, for as long as that keeps more."""
        chosen: list[np.ndarray] = []
        candidates, worth = self._candidates(), self._worth([])
        while len(self._rows):
            rests = [chosen] if len(chosen) < MOST_CHOSEN else []
            rests += [chosen[:n] + chosen[n + 1 :] for n in range(len(chosen))]
            for rest in rests:
                trial = max(([*rest, each] for each in candidates), key=self._worth)
                if (found := self._worth(trial)) > worth:
                    chosen, worth = trial, found
                    break
            else:
                break
        return self._dealt(chosen)

    def _candidates(self) -> list[np.ndarray]:
        """The commonest patterns, their unions, and the emptiest columns in turn."""
        blank = self._blank[self._rows]
        if not len(blank):
            return []
        groups = sorted(_by_pattern(blank), key=len, reverse=True)[:MOST_TRIED]
        common = [blank[rows[0]] for rows in groups]
        unions = [a | b for a, b in combinations(common[:7], 2)]
        gaps = blank.sum(axis=0)
        limits = np.unique(
            np.quantile(np.unique(gaps), np.linspace(0, 1, MOST_TRIED), method="lower")
        )
        every = np.unique([*common, *unions, *(gaps > limit for limit in limits)], axis=0)
        return list(every)

    def _dealt(self, patterns: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each row goes to the fullest pattern in which it is safe."""
        left, dealt = self._rows, []
        for pattern in sorted(patterns, key=np.count_nonzero):
            fitting = left[(self._blank[left] <= pattern).all(axis=1)]
            dealt.append((pattern, self._levels.safe_part(fitting, pattern)))
            left = np.setdiff1d(left, dealt[-1][1], assume_unique=True)
        return dealt

    def _worth(self, patterns: list[np.ndarray]) -> float:
        """A column's last cells count most, as a site without any stops every fit that has it."""
        kept = self._kept + sum(len(rows) * ~pattern for pattern, rows in self._dealt(patterns))
        return float(np.sqrt(kept * self._known).sum())


def folds(
    levels: Levels, blank: np.ndarray, test: float, validation: float, seed: int
) -> np.ndarray:
    """Each row's part, were both held out. Within a pattern, each part is safe by itself."""
    parts = np.full(len(blank), TRAIN, np.int8)
    people = np.arange(len(blank)) if levels.people is None else levels.people
    for rows in _by_pattern(blank):
        left, mask = rows, blank[rows[0]]
        for part, share in ((TEST, test), (VALIDATION, validation)):
            best, wanted = rows[:0], round(share * len(left))
            for draw in range(DRAWS):
                keys = randomness.client_keys(seed, "fold", 2 * draw + part, people[left])
                shuffled = left[np.argsort(keys, kind="stable")]
                best = max(best, _held(levels, shuffled, wanted, mask), key=len)
                if len(best) >= wanted:
                    break
            parts[best], left = part, np.setdiff1d(left, best)
    return parts


def _held(levels: Levels, rows: np.ndarray, wanted: int, mask: np.ndarray) -> np.ndarray:
    """The first of the rows, but for those of a level that is too rare to be on both sides."""
    eligible, codes = rows, levels.codes[:, ~mask]
    while len(drawn := eligible[:wanted]):
        if levels.people is not None:  # a person stays on one side
            drawn = eligible[np.isin(levels.people[eligible], levels.people[drawn])]
        sides, count = (drawn, np.setdiff1d(rows, drawn)), len(eligible)
        for side in sides:
            exposed = levels.exposed(side, mask)
            for column in np.flatnonzero(exposed.any(axis=0)):
                rare = codes[side[exposed[:, column]], column]
                eligible = eligible[~np.isin(codes[eligible, column], rare)]
        if len(eligible) == count:
            are_safe = all(len(side) == len(levels.safe_part(side, mask)) > 0 for side in sides)
            return drawn if are_safe else drawn[:0]
    return drawn


def _by_pattern(blank: np.ndarray) -> list[np.ndarray]:
    packed = np.ascontiguousarray(np.packbits(blank, axis=1))
    _, which = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)
    return np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
