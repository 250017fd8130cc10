"""The server halves of Clip21-SGD2M and Clip-SGD where rows are protected.

Every client answers in every round, and `participation` picks the rows. `row_clip` bounds a row's
gradient. The noise comes before clip_τ, so τ has no part in the guarantee.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive, Share
from fedsim.privacy.form import PrivateForm

from .clip21 import Clip21, ClipSgd


@dataclass(kw_only=True)
class RowClip21(Clip21):
    beta: Share
    row_clip: Positive = 1.0

    unit = "example"

    def private_form(self) -> PrivateForm:
        # Where τ doesn't bind and β̂ = 1, g is the mean of the clients' momenta.
        return PrivateForm(self.row_clip, momentum=1 - self.beta)


@dataclass(kw_only=True)
class RowClipSgd(ClipSgd):
    row_clip: Positive = 1.0

    unit = "example"

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        return super().step(x, total, self.federation.population, memory)  # `weight` counts rows

    def private_form(self) -> PrivateForm:
        return PrivateForm(self.row_clip)
