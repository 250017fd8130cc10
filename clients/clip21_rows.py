"""The client halves of Clip21-SGD2M and Clip-SGD where rows are protected.

The steps are the same, but ∇f_i(x; batch) is the noisy mean of the batch's clipped row gradients.
"""

from dataclasses import dataclass

from fedsim.method.gradient_client import RowGradientClient

from .clip21 import Clip21Client, ClipSgdClient


@dataclass(kw_only=True)
class RowClip21Client(RowGradientClient, Clip21Client):
    pass


@dataclass(kw_only=True)
class RowClipSgdClient(RowGradientClient, ClipSgdClient):
    pass
