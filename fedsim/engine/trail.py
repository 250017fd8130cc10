"""A linear model's parameters over the later half of the rounds, and which of them still drift."""

import numpy as np

from fedsim.engine.folder import Progress

MOST_PARAMETERS = 1000
SPACING = 1.1  # between the numbers of two rounds that are kept, so that there are about eight
# If the gap to the limit shrinks at a steady rate, 5% of it is left when the later half of the
# rounds makes this share of the way.
DRIFT = 0.2
SLIGHT = 0.05  # as a share of the largest slope
STRAIGHT = 0.8  # of the way gone; noise goes to and fro
SLOWED = 1 / 3  # of its mean speed: a parameter that ends slower than this has arrived


def extend(progress: Progress, parameters: np.ndarray) -> None:
    number, trail = progress.round, progress.trail
    if number == 1:
        progress.trail = [(1, parameters.tolist())] if len(parameters) <= MOST_PARAMETERS else []
    elif trail and number >= SPACING * trail[-1][0]:
        later = [(round_, values) for round_, values in trail if round_ >= number / 2 - 1]
        progress.trail = [*later, (number, parameters.tolist())]


def drifting(progress: Progress, parameters: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """For each parameter. `slopes` marks those that aren't intercepts."""
    number, trail = progress.round, progress.trail or []
    earlier = {round_: values for round_, values in trail if number / 2 - 1 <= round_ < number}
    if len(earlier) < 2:
        return np.zeros(len(parameters), bool)
    steps = np.diff([*earlier.values(), parameters], axis=0)
    spans, moved, sizes = np.diff([*earlier, number]), steps.sum(axis=0), np.abs(parameters)
    far = np.abs(moved) > np.maximum(DRIFT * sizes, SLIGHT * sizes[slopes].max(initial=0))
    straight = np.abs(moved) > STRAIGHT * np.abs(steps).sum(axis=0)
    steady = np.count_nonzero(steps * moved <= 0, axis=0) <= len(steps) // 5
    lately = np.abs(steps[-2:].sum(axis=0)) / spans[-2:].sum()
    return far & straight & steady & (lately > SLOWED * np.abs(moved) / spans.sum())
