"""`fedsim privacy`: what each mechanism would cost, without training."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, Share
from fedsim.privacy import gaussian
from fedsim.privacy.factorisations import MECHANISMS, MOST_STEPS, Workload, factorise, lowest_error
from fedsim.privacy.settings import Delta, Epsilon


@dataclass(kw_only=True)
class Planning:
    rounds: Annotated[int, Field(ge=1, le=MOST_STEPS)]
    participations: Count
    min_separation: Count
    bands: Count | Literal["auto"]
    momentum: Fraction
    decay: Share
    epsilon: Epsilon
    delta: Delta

    def table(self) -> dict[str, dict[str, float]]:
        if (self.participations - 1) * self.min_separation >= self.rounds:
            raise InputError(
                f"{self.participations} participations at least {self.min_separation} rounds apart "
                f"don't fit in {self.rounds} rounds. Lower --participations or --min-separation."
            )
        workload = Workload(
            self.rounds, self.participations, self.min_separation, self.decay, self.momentum
        )
        sigma = gaussian.sigma(self.epsilon, self.delta)
        table = {}
        for name in MECHANISMS:
            if self.bands == "auto":
                factors = lowest_error(name, workload, self.rounds)
            else:
                factors = factorise(name, workload, self.bands)
            table[name] = {
                "sensitivity": factors.sensitivity,
                "rmse": factors.rmse,
                "noise_multiplier": factors.sensitivity * sigma,
            } | ({"bands": len(factors.band)} if self.bands == "auto" else {})
        return table
