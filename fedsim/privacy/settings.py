"""The `privacy` config group."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, Whole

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
