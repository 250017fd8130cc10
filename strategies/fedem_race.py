"""Which of EM's starts go on. Every start costs the clients a sum in every round that it runs.

The starts of one size and one age are a wave. It is halved until one start is left. That one is
then run beside a copy that leaps ahead, and each round keeps the better of the two.
"""

import numpy as np

from .fedem_starts import Fits, tie

HALVED_AFTER = (2, 3, 4, 6)  # rounds; a start's first likelihood is of its random draw
ALONE_AFTER = 8
LEAPS = np.array([2.0, 4.0])  # in turn, as multiples of EM's step


def beaten(fits: Fits, gain: np.ndarray) -> np.ndarray:
    """The starts that lose to others of their wave. A young start's pace counts in its favour."""
    young = fits.age < ALONE_AFTER
    promise = fits.log_likelihood + np.where(young & (fits.age > HALVED_AFTER[0]), gain, 0)
    judged = ~young | np.isin(fits.age, HALVED_AFTER)
    lost = np.zeros(len(fits), bool)
    for size, age in set(zip(fits.size[judged].tolist(), fits.age[judged].tolist(), strict=True)):
        wave = np.flatnonzero((fits.size == size) & (fits.age == age))
        ranked = wave[_best_first(promise[wave])]
        if age < ALONE_AFTER:
            ranked = ranked[np.argsort(~fits.sound[ranked], kind="stable")]
        lost[ranked[-(-len(wave) // 2) if age < ALONE_AFTER else 1 :]] = True
    return lost


def leaps(before: Fits, after: Fits) -> Fits:
    """EM's steps grow short long before it arrives, so a longer one often saves several rounds."""
    alone = (after.age >= ALONE_AFTER) & after.sound
    return after[alone].beyond(before[alone], LEAPS[after.age[alone] % len(LEAPS)])


def _best_first(levels: np.ndarray) -> np.ndarray:
    """Starts that tie keep their order."""
    order = np.argsort(-levels)
    ranked = levels[order]
    place = np.zeros(len(order), np.int64)
    place[order[1:]] = np.cumsum(~(ranked[1:] + tie(ranked[1:]) >= ranked[:-1]))
    return np.argsort(place, kind="stable")
