"""DP-SGD (Abadi et al. 2016), in the form that the BISR paper analyses.

With g the mean of the batch's clipped gradients, and under privacy its noise:

    m ← momentum · m + g        θ ← (1 − weight_decay) θ − lr · m

Every site answers in every round. The `participation` config picks the rows.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Fraction, Positive
from fedsim.method.optimiser import MayAdapt, Optimiser
from fedsim.privacy.settings import PrivateForm


@dataclass(kw_only=True)
class DpSgd(MayAdapt, Optimiser):
    lr: Positive
    clip: Positive | Literal["adaptive"] | None
    momentum: Fraction
    weight_decay: Fraction

    unit = "example"

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        m = total / weight
        if self.momentum:
            m = self.momentum * memory.get("m", 0) + m
        x = x - self.lr * m - self.weight_decay * x if self.weight_decay else -self.lr * m + x
        return x, {"m": m} if self.momentum else {}

    def private_form(self) -> PrivateForm:
        form = PrivateForm(decay=1 - self.weight_decay, momentum=self.momentum)
        return self._with_clip(form, self.clip)

    def check(self) -> None:
        super().check()
        self.federation.require_no_batch_statistics()
