"""The client half of DP-SGD: each row of the batch sends its own clipped gradient."""

from dataclasses import dataclass

from fedsim.base.settings import Positive
from fedsim.method.client import Client, Cohort
from fedsim.privacy.clipping import clip
from fedsim.protocol.messages import Reply, Request


@dataclass(kw_only=True)
class DpSgdClient(Client):
    clip: Positive | None

    unit = "example"  # so the cohort that `train` gets is the batch, with a row as each member

    def train(self, request: Request, cohort: Cohort) -> Reply:
        gradients, losses = self.trainer.row_gradients(request["parameters"], cohort)
        if self.clip is not None and not self.private:  # under privacy, the guard clips
            clip(gradients, self.clip)
        return Reply({"loss": losses.sum(), "weight": len(cohort)}, updates=gradients)
