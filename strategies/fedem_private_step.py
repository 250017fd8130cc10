"""Private EM's M-step: a Newton step for each component, from sums of clipped residuals."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.stats import client_bounds as bounds

from .fedem_private_groups import Groups
from .fedem_private_start import repaired

LEAST_DISTANCE = 0.1
LEAST_VARIANCE = 1e-24
STRETCH = 1.15  # clipping shortens a gradient by about this much


@dataclass(frozen=True)
class Step:
    """One round. `noise` is the deviation in each number of its sums."""

    groups: Groups
    sizes: np.ndarray
    noise: float
    components: int  # that are wanted in the end

    @property
    def width(self) -> int:
        return self.groups.theta.shape[1]

    @cached_property
    def gram_bound(self) -> float:
        return float(bounds.gram_bound(1 / np.mean(1 / self.sizes), self.width))

    @cached_property
    def shares(self) -> np.ndarray:
        """Of the round's budget: for counts, weights, residuals' squares, gradients and XᵀX.

        A part that would tell nothing leaves its share to the gradients.
        """
        edge = self.gram_bound * self.noise * math.sqrt(2 * self.width / 0.15)
        grams = 0.15 if edge < 0.75 * len(self.sizes) / self.components else 0.0
        weights = 0.05 if np.ptp(self.sizes) else 0.0
        counts = 0.2 if len(self.groups) > self.components else 0.08  # merging goes by them
        return np.array([counts, weights, 0.11, 0.89 - counts - weights - grams, grams])

    @property
    def count_noise(self) -> float:
        return self.noise / math.sqrt(self.shares[0])

    @cached_property
    def _weights(self) -> np.ndarray:
        """Of each client's gradient in each component's sum."""
        return 1 / bounds.gradient_bound(self.sizes, self.width, self.groups.distance)

    @cached_property
    def usual_bound(self) -> np.ndarray:
        return 1 / self._weights.mean(axis=0)

    def arrays(self) -> Arrays:
        distance = self.groups.distance
        return {"shares": self.shares, "usual_bound": self.usual_bound, "distance": distance}

    def taken(self, sums: np.ndarray, memory: float) -> tuple[Groups, np.ndarray]:
        """The new components, and about how large their squared errors are.

        `memory` is the weight of the earlier counts.
        """
        old, width = self.groups, self.width
        roots = np.sqrt(np.where(self.shares > 0, self.shares, 1))
        parts = np.split(sums, [1, 2, 3, 3 + width], axis=1)
        counts, weights, squares, gradients, grams = map(np.divide, parts, roots)
        noise = self.noise / roots
        count = memory * old.count + (1 - memory) * counts[:, 0]
        # Too small a divisor would overshoot, and too large a one only slows the steps.
        members = np.maximum(np.maximum(count, counts[:, 0] - noise[0]), max(1.5 * noise[0], 1))

        # A group's clients may be larger or smaller than most, as far as sizes vary at all.
        prior = np.minimum(self._weights * self.usual_bound, 2) - 1
        trust = prior.var(axis=0) / (prior.var(axis=0) + (noise[1] / members) ** 2)
        weight = 1 + (1 - trust) * prior.mean(axis=0) + trust * weights[:, 0] / members
        rate = STRETCH * self.usual_bound / (members * np.clip(weight, 0.4, 2))

        slopes, steps = gradients * rate[:, None], gradients * rate[:, None]
        jitter = width * (noise[3] * rate) ** 2  # the noise's part in the squared step
        for k in range(len(old)) if self.shares[-1] else ():
            unit = self.gram_bound / members[k]
            inverse = np.linalg.inv(repaired(grams[k] * unit, noise[4] * unit))
            steps[k], jitter[k] = inverse @ slopes[k], jitter[k] * np.trace(inverse) / width
        length = np.vecdot(steps, slopes)  # squared, and in σ, which no true step passes
        steps /= np.sqrt(np.maximum(length, 1))[:, None]
        gain = np.clip(length - jitter, 0, 1)

        excess = bounds.SQUARE_BOUND * squares[:, 0] / members
        # A σ that noise made too small would lose its clients, and never win them back.
        least = np.minimum(0.25 + bounds.SQUARE_BOUND * noise[2] / members / 2, 0.7)
        factor = np.clip(1 + excess - gain, least, 1 / least.clip(0.5))
        new = Groups(
            theta=old.theta + np.sqrt(old.variance)[:, None] * steps,
            variance=np.maximum(old.variance * factor, LEAST_VARIANCE),
            count=count,
            distance=old.distance,
        )
        moved = np.sqrt(length * old.variance / new.variance)
        new.distance = np.clip(np.maximum(moved, old.distance / 2), LEAST_DISTANCE, 1)
        return new, old.variance * (jitter + gain / 2)
