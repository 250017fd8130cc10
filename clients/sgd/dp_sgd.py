"""The client half of DP-SGD: each row of the batch sends its own clipped gradient."""

from dataclasses import dataclass
from typing import Literal

from fedsim.base.settings import Positive
from fedsim.method.client import Client, clipped_gradients, numbers_per_row
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort


@dataclass(kw_only=True)
class DpSgdClient(Client):
    clip: Positive | Literal["adaptive"] | None

    unit = "example"  # so the cohort that `train` gets is the batch, with a row as each member

    def train(self, request: Request, cohort: Cohort) -> Reply:
        clip = None if self.clip == "adaptive" else self.clip
        return clipped_gradients(self, request["parameters"], cohort, clip)

    def numbers_per_client(self, request: Request) -> int:
        return numbers_per_row(self, request)
