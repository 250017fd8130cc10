"""The config keys of federated EM, which its M-step, its search and its report all read."""

from dataclasses import dataclass
from typing import Literal

from fedsim.base.settings import Count, NonNegative, Positive, Whole
from fedsim.method.strategy import Strategy
from fedsim.stats.response import FamilyName, Response


@dataclass(kw_only=True)
class EmSettings(Strategy):
    components: Count | Literal["auto"]
    max_components: Count
    starts: Count
    patience: Whole
    tolerance: NonNegative
    learn_weights: bool
    sigma: Positive | None
    start_radius: NonNegative | None
    family: FamilyName = "auto"
    exchange: Literal["rounds", "once"] = "rounds"
    errors: Literal["cluster", "model"] | None = None  # a stored run that lacks it has the model's

    @property
    def response(self) -> Response:
        return Response(self.federation.schema, self.family)

    @property
    def gaussian(self) -> bool:
        return self.response.family.name == "gaussian"

    @property
    def learns_noise(self) -> bool:
        return self.gaussian and self.sigma is None

    def candidates(self) -> list[int]:
        """The numbers of components to try."""
        if self.start_radius is not None:
            return [len(self.federation.truth["theta"])]
        if self.components == "auto":
            return list(range(1, min(self.max_components, self.federation.population) + 1))
        return [self.components]
