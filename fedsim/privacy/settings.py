"""The `privacy` config group, and what a method declares in order to be private."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, Whole

# -- The user's settings.

# Far wider than any use, and inside what double precision can account for.
Epsilon = Annotated[float, Field(ge=1e-3, le=1000, allow_inf_nan=False, strict=True)]
Delta = Annotated[float, Field(ge=1e-15, lt=1, allow_inf_nan=False, strict=True)]


@dataclass(kw_only=True)
class Privacy:
    mechanism: Literal["gaussian", "bsr", "bisr", "band_inv_mf", "band_mf", "blt", "auto"]
    epsilon: Epsilon
    delta: Delta
    unit: Literal["auto", "client", "example"]
    trust: Literal["central", "distributed", "local"]
    bands: Count | Literal["auto"]
    memory_mb: Count
    noise_source: Literal["auto", "seed", "entropy"]
    colluders: Whole = 1
    scale_share: Fraction | Literal["auto"] = "auto"
    score_share: Fraction | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.mechanism == "auto" and self.bands != "auto":
            raise InputError(
                "privacy=auto chooses the bands itself. Leave privacy.bands out and limit them "
                "with privacy.memory_mb, or name a mechanism, such as privacy=band_mf."
            )
        if self.colluders != Privacy.colluders and self.trust != "distributed":
            raise InputError(
                f"privacy.colluders has no effect with privacy.trust={self.trust}. "
                "Leave it out, or use privacy.trust=distributed."
            )


def no_privacy() -> None:
    """What `privacy=none` builds."""


# -- The method's private form.

TRAIN, UPDATE = "train", "update"  # the phase and the name of the statistic that `clip` bounds
SCALES, SCORES = "privacy.scales", "privacy.scores"  # the phases of fedsim's own statistics
# Under adaptive clipping: a round's norm, in its request and in the reply that the strategy gets,
# and in that reply also the noisy sum as it was released.
NORM, RELEASED = "privacy.norm", "privacy.released"


@dataclass(frozen=True)
class Statistic:
    """A sum over units that a method may learn under privacy, beside its updates or without any.

    Each unit's part is clipped to `bound`, and the sum gets Gaussian noise of deviation
    bound · σ(ε, δ) · √(releases / share).

    Args:
        phase: The client's method that gives it, in a round or for `federation.ask`.
        name: Its key in that reply's `terms`. The strategy reads the noisy sum as `reply[name]`.
        bound: The largest norm of one unit's part.
        share: Its part of the budget, as a share of μ². All shares add up to at most 1.
        releases: How often the phase may be asked in the whole run.

    Example:
        >>> Statistic("spread", "squares", bound=4.0, share=0.1).releases
        1
    """

    phase: str
    name: str
    bound: float
    share: float
    releases: int = 1


@dataclass(frozen=True)
class PrivateForm:
    """A method's promise that it needs only some sums. fedsim clips them and adds the noise.

    Args:
        clip: The largest norm of a unit's row of `updates` in the phase `train`. Their sum gets
            the share of the budget that `statistics` leave. None if the method sends no updates.
        decay: The share of the parameters that the server keeps in a step.
        momentum: The share of its last direction that it keeps. Both shape correlated noise.
        not_covered: Words for the privacy statement, on anything else that the method publishes.
        statistics: The other sums that it needs, each a `Statistic`.
        adaptive: Whether the norm starts at `clip`, and then follows the updates' own norms.

    Example:
        >>> form = PrivateForm(clip=1.0, statistics=(Statistic("count", "positives", 1.0, 0.25),))
        >>> form.update_share
        0.75
    """

    clip: float | None = None
    decay: float = 1.0
    momentum: float = 0.0
    not_covered: tuple[str, ...] = ()
    statistics: tuple[Statistic, ...] = ()
    adaptive: bool = False

    @property
    def update_share(self) -> float:
        return 1 - sum(statistic.share for statistic in self.statistics)
